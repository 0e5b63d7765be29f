"""Opening a model of any kind. Nothing in a model's files is run as code."""

import zipfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from espnet2_aac.decode import SCORERS
from espnet2_aac.embedders import EMBEDDERS
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.fileio.fingerprint import read_unchanged
from espnet2_aac.fileio.weights import State, load_checkpoint, load_strictly, state_from_bytes, with_prefix
from espnet2_aac.model import DECODERS, POSTENCODERS
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.settings.model import RELEASE_FILES
from espnet2_aac.store.card import (
    CARD_FILE,
    ENCODER_FILE,
    TOKENIZER_FILE,
    WAY_OUT,
    WEIGHTS_FILE,
    ModelCard,
    parse_card,
)
from espnet2_aac.store.encoder import encoder_digest, encoder_state, restore_encoder
from espnet2_aac.store.locate import locate_model
from espnet2_aac.store.release import load_release
from espnet2_aac.store.shapes import require_encoder_shapes, require_model_shapes
from espnet2_aac.store.tokenizer import CaptionTokenizer
from espnet2_aac.store.trained import TrainedModel

type Allowed = bool | Collection[str]  # every `module:Class` name in the model, or only these
type _Read = Callable[[str], tuple[bytes, object]]  # a file of the model, and how messages name it

_MAX_UNPACKED_BYTES = 50 * 10**9
_PARTS = ("model.", "encoder.", "objective.")


def load_model(source: str | Path, allow_import: Allowed = False) -> TrainedModel:
    """A packed zip, an experiment folder, a checkpoint in one, or the authors' release (folder or hub id)."""
    path = locate_model(source)
    if path.name == RELEASE_FILES[1]:
        return load_release(path.parent)
    read = _reader(path)
    card = _trusted(parse_card(*read(CARD_FILE)), path, allow_import)
    if path.suffix == ".pth":
        checkpoint: Any = load_checkpoint(path)
        state = checkpoint.get("model", checkpoint)  # checkpoint.pth holds the optimiser too
    else:
        state = state_from_bytes(*read(path.name if path.suffix == ".safetensors" else WEIGHTS_FILE))
    return _assemble(card, state, read, path)


def load_tokenizer(source: str) -> CaptionTokenizer:
    """A model's, without its weights where they lie apart."""
    path = locate_model(source)
    if path.name == RELEASE_FILES[1]:
        return load_release(path.parent).tokenizer
    return _tokenizer(parse_card(*_reader(path)(CARD_FILE)), _reader(path))


def _reader(path: Path) -> _Read:
    return partial(_from_folder, path.parent) if path.suffix in (".pth", ".safetensors") else partial(_from_zip, path)


def _from_folder(folder: Path, name: str) -> tuple[bytes, object]:
    return read_unchanged(folder / name, WAY_OUT), folder / name


def _from_zip(path: Path, name: str) -> tuple[bytes, object]:
    try:
        with zipfile.ZipFile(path) as archive:
            member = archive.getinfo(name)
            if member.flag_bits & 1:
                raise AacError(f"{path}: {name} is encrypted; give the zip as stage 13 wrote it")
            if member.file_size > min(_MAX_UNPACKED_BYTES, 10**8 + 10 * member.compress_size):
                raise AacError(f"{path}: {name} would unpack to {member.file_size} bytes, too many")
            return archive.read(member), path
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, ValueError, OSError, NotImplementedError) as error:
        if isinstance(error, PermissionError):
            raise
        raise AacError(
            f"{path}: damaged, or not a packed model ({first_line(error)}). Copy it again, or pack it again by stage 13"
        ) from error


def _trusted(card: ModelCard, where: Path, allow_import: Allowed) -> ModelCard:
    architecture, weights = card.architecture, card.inference.get("rerank_conf")
    named = [
        (ENCODERS, card.encoder.name),
        (POSTENCODERS, architecture.postencoder),
        (DECODERS, architecture.decoder),
        *([(EMBEDDERS, card.embedder.name)] if card.embedder else []),
        *((SCORERS, name) for name in (weights if isinstance(weights, dict) else ())),
    ]
    for registry, name in named:
        if allow_import is not True and name not in (allow_import or ()):
            registry.require_installed(name, where)
    return card


def _assemble(card: ModelCard, state: State, read: _Read, where: Path) -> TrainedModel:
    """`state` has the keys `model.*`. If they were trained too, it has `encoder.*`, and loss terms' `objective.*`."""
    if unknown := [key for key in state if not str(key).startswith(_PARTS)]:
        raise AacError(f"{where}: not a checkpoint of ours: it has the tensor {unknown[0]!r}")
    own, encoder, objective = (with_prefix(state, prefix) for prefix in _PARTS)
    if encoder:
        own_digest = encoder_digest(card.encoder.name, card.encoder.conf, encoder)
        card = replace(card, encoder=replace(card.encoder, digest=own_digest))
    else:
        encoder = encoder_state(card.encoder, *read(ENCODER_FILE))
    require_model_shapes(card, own, where)
    require_encoder_shapes(card, encoder, where)
    model = CaptionModel(card.architecture).eval()
    load_strictly(model, own, where)
    return TrainedModel(card, restore_encoder(card.encoder, encoder, where), model, _tokenizer(card, read), objective)


def _tokenizer(card: ModelCard, read: _Read) -> CaptionTokenizer:
    data, where = read(TOKENIZER_FILE)
    return CaptionTokenizer.parse(data, card.architecture.vocabulary, where)
