"""Opening a model of any kind. Nothing in a model's files is run as code."""

import zipfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from espnet2_aac.decode import SCORERS
from espnet2_aac.embedders import EMBEDDERS
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.fileio.weights import State, load_strictly, load_torch_file, state_from_bytes, with_prefix
from espnet2_aac.model import DECODERS, POSTENCODERS
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.settings.model import RELEASE_FILES
from espnet2_aac.store.card import CARD_FILE, ENCODER_FILE, TOKENIZER_FILE, WEIGHTS_FILE, ModelCard, parse_card
from espnet2_aac.store.encoder import encoder_digest, restore_encoder
from espnet2_aac.store.locate import locate_model
from espnet2_aac.store.release import load_release
from espnet2_aac.store.tokenizer import CaptionTokenizer
from espnet2_aac.store.trained import TrainedModel

type Allowed = bool | Collection[str]  # every `module:Class` name in the model, or only these

_MAX_UNPACKED_BYTES = 50 * 10**9


def load_model(source: str | Path, allow_import: Allowed = False) -> TrainedModel:
    """A packed zip, an experiment folder, a checkpoint in one, or the authors' release (folder or hub id)."""
    path = locate_model(source)
    if path.name == RELEASE_FILES[1]:
        return load_release(path.parent)
    if path.suffix in (".pth", ".safetensors"):
        return _load_folder(path, allow_import)
    return _load_zip(path, allow_import)


def _load_folder(path: Path, allow_import: Allowed) -> TrainedModel:
    """`path` is a file of weights, beside the folder's other files."""
    folder = path.parent
    card = _trusted_card((folder / CARD_FILE).read_bytes(), folder / CARD_FILE, allow_import)
    state: Any = load_torch_file(path) if path.suffix == ".pth" else state_from_bytes(path.read_bytes(), path)
    state = state.get("model", state)  # checkpoint.pth holds the optimiser too
    return _assemble(card, state, lambda name: (folder / name).read_bytes(), path)


def _load_zip(path: Path, allow_import: Allowed) -> TrainedModel:
    def read(name: str) -> bytes:
        try:
            with zipfile.ZipFile(path) as archive:
                member = archive.getinfo(name)
                if member.file_size > min(_MAX_UNPACKED_BYTES, 10**8 + 10 * member.compress_size):
                    raise AacError(f"{path}: {name} would unpack to {member.file_size} bytes, too many")
                return archive.read(member)
        except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, NotImplementedError) as error:
            raise AacError(f"{path}: damaged, or not a packed model ({first_line(error)})") from error

    card = _trusted_card(read(CARD_FILE), path, allow_import)
    return _assemble(card, state_from_bytes(read(WEIGHTS_FILE), path), read, path)


def _trusted_card(data: bytes, where: Path, allow_import: Allowed) -> ModelCard:
    card = parse_card(data, where)
    named = [
        (ENCODERS, card.encoder.name),
        (POSTENCODERS, card.architecture.postencoder),
        (DECODERS, card.architecture.decoder),
    ]
    weights = card.inference.get("rerank_conf")
    named += [(SCORERS, name) for name in (weights if isinstance(weights, dict) else ())]
    for registry, name in named + ([(EMBEDDERS, card.embedder.name)] if card.embedder else []):
        if allow_import is not True and name not in (allow_import or ()):
            registry.require_installed(name, where)
    return card


def _assemble(card: ModelCard, state: State, read: Callable[[str], bytes], where: Path) -> TrainedModel:
    """`state` has the keys `model.*` and, if the encoder was trained too, `encoder.*`."""
    if unknown := [key for key in state if not key.startswith(("model.", "encoder."))]:
        raise AacError(f"{where}: not a checkpoint of ours: it has the tensor {unknown[0]!r}")
    model = CaptionModel(card.architecture).eval()
    load_strictly(model, with_prefix(state, "model."), where)
    trained = with_prefix(state, "encoder.")
    encoder = restore_encoder(card.encoder, trained or state_from_bytes(read(ENCODER_FILE), where), where)
    if trained:
        own_digest = encoder_digest(card.encoder.name, card.encoder.conf, encoder)
        card = replace(card, encoder=replace(card.encoder, digest=own_digest))
    definition = read(TOKENIZER_FILE).decode(errors="replace")
    tokenizer = CaptionTokenizer(definition, card.architecture.eos_id, card.architecture.pad_id)
    return TrainedModel(card, encoder, model, tokenizer)
