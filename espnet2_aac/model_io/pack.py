"""Writing a model as four files that need nothing else: in a folder, or in one zip, which can hold an ensemble too."""

import hashlib
import json
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from espnet2_aac.cache.keys import names_local_path
from espnet2_aac.config import Conf
from espnet2_aac.config.model import streams_of
from espnet2_aac.data.atomic import atomic_open, write_bytes
from espnet2_aac.data.formats import versioned
from espnet2_aac.errors import AacError
from espnet2_aac.model_io.card import CARD_FILE, ENCODER_FILE, TOKENIZER_FILE, WEIGHTS_FILE, ModelCard
from espnet2_aac.model_io.files import ENSEMBLE_FILE, EnsembleIndex
from espnet2_aac.model_io.plug_ins import packages
from espnet2_aac.model_io.trained import TrainedModel
from espnet2_aac.pretrained.weights import state_to_bytes

type _Files = Iterator[tuple[str, bytes]]


def save_folder(trained: TrainedModel, folder: Path) -> None:
    for name, data in _files(trained, trained.card):
        write_bytes(folder / name, data)


def pack(members: Sequence[TrainedModel], inference: Conf, path: Path) -> None:
    """`inference` becomes the packed model's way of decoding. No path of this machine is stored."""
    files = [_files(member, _portable(member.card, inference)) for member in members]
    with atomic_open(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, data in files[0] if len(files) == 1 else _as_ensemble(files):
            archive.writestr(zipfile.ZipInfo(name), data)  # undated, so that equal models give equal files


def _as_ensemble(members: Sequence[_Files]) -> _Files:
    """A file that members share, such as a frozen encoder, is stored once."""
    stored, index = dict[bytes, str](), [dict[str, str]() for _ in members]
    for number, (files, names) in enumerate(zip(members, index, strict=True), 1):
        for name, data in files:
            names[name] = stored.setdefault(hashlib.sha256(data).digest(), own := f"member{number}/{name}")
            if names[name] == own:
                yield own, data
    yield ENSEMBLE_FILE, json.dumps(versioned("ensemble", asdict(EnsembleIndex(index))), indent=2).encode()


def _portable(card: ModelCard, inference: Conf) -> ModelCard:
    card = replace(card, inference=inference)
    card = replace(card, packages=packages(card))
    streams, fusion = streams_of(card.encoder.name, card.encoder.conf), card.architecture.fusion
    confs: dict[str, dict[Any, Any]] = {
        "encoder": dict(enumerate(value for stream in streams for value in stream.encoder_conf.values())),
        "fusion": fusion.conf if fusion else {},
        "postencoder": card.architecture.postencoder_conf,
        "decoder": card.architecture.decoder_conf,
        **{f"scorer {name!r}": conf for name, conf in inference.get("scorers_conf", {}).items()},
    }
    for kind, conf in confs.items():
        if paths := [value for value in conf.values() if names_local_path(value)]:
            raise AacError(
                f"the model cannot be packed: its {kind} is built from the local path {paths[0]!r}. "
                "Give an encoder a portable_conf() method, as docs/extending.md shows"
            )
    if card.embedder is not None and any(map(names_local_path, card.embedder.conf.values())):
        conf = {key: Path(v).name if names_local_path(v) else v for key, v in card.embedder.conf.items()}
        card = replace(card, embedder=replace(card.embedder, conf=conf, local_files=True))
    return card


def _files(trained: TrainedModel, card: ModelCard) -> _Files:
    yield WEIGHTS_FILE, state_to_bytes(trained.model.state_dict(prefix="model."))
    yield ENCODER_FILE, state_to_bytes(trained.encoder.state_dict())
    yield TOKENIZER_FILE, trained.tokenizer.definition.encode()
    yield (CARD_FILE, json.dumps(versioned("model", asdict(replace(card, weights=WEIGHTS_FILE))), indent=2).encode())
