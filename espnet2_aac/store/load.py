"""Opening a model of any kind. Nothing in a model's files is run as code."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.blank import blank_unless
from espnet2_aac.fileio.weights import State, load_checkpoint, load_strictly, state_from_bytes, with_prefix
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.settings.model import RELEASE_FILES
from espnet2_aac.store.card import CARD_FILE, ENCODER_FILE, TOKENIZER_FILE, WEIGHTS_FILE, ModelCard, parse_card
from espnet2_aac.store.encoder import encoder_digest, encoder_state, restore_encoder
from espnet2_aac.store.files import Read, readers
from espnet2_aac.store.locate import locate_model
from espnet2_aac.store.members import member_names, require_fit
from espnet2_aac.store.plug_ins import Allowed, model_plug_ins, naming_packages, require_trusted
from espnet2_aac.store.release import load_release
from espnet2_aac.store.shapes import require_encoder_shapes, require_model_shapes
from espnet2_aac.store.tokenizer import CaptionTokenizer
from espnet2_aac.store.trained import TrainedModel

_PARTS = ("model.", "encoder.", "objective.")


def load_model(source: str | Path, allow_import: Allowed = False) -> TrainedModel:
    """A packed zip, an experiment folder, a checkpoint in one, or the authors' release (folder or hub id)."""
    path = locate_model(source)
    return load_release(path.parent) if _is_release(path) else _load(path, _only_reader(path), allow_import)


def load_members(sources: Sequence[str | Path], allow_import: Allowed = False) -> list[TrainedModel]:
    """Models that decode together. A source may be a packed ensemble. Equal encoders are in memory once."""
    models, encoders = list[TrainedModel](), dict[str, nn.Module]()
    for source, path in [(source, locate_model(source)) for source in sources]:
        reads: Sequence[Read | None] = [None] if _is_release(path) else readers(path)
        for name, read in zip(member_names(source, len(reads)), reads, strict=True):
            model = _load(path, read, allow_import) if read else load_release(path.parent)
            encoder = encoders.setdefault(model.card.encoder.digest, model.encoder)
            models.append(replace(model, encoder=encoder, name=name))
    require_fit([model.member for model in models])
    return models


def load_tokenizer(source: str) -> CaptionTokenizer:
    """A model's, without its weights where they lie apart."""
    if _is_release(path := locate_model(source)):
        return load_release(path.parent).tokenizer
    read = _only_reader(path)
    return _tokenizer(parse_card(*read(CARD_FILE)), read)


def _is_release(path: Path) -> bool:
    return path.name == RELEASE_FILES[1]


def _only_reader(path: Path) -> Read:
    if len(found := readers(path)) > 1:
        raise AacError(f"{path}: is an ensemble of {len(found)} models, and training starts from one. Name a member")
    return found[0]


def _load(path: Path, read: Read, allow_import: Allowed) -> TrainedModel:
    require_trusted(card := parse_card(*read(CARD_FILE)), path, allow_import)
    if path.suffix == ".pth":
        checkpoint: Any = load_checkpoint(path)
        state = checkpoint.get("model", checkpoint)  # checkpoint.pth holds the optimiser too
    else:
        state = state_from_bytes(*read(path.name if path.suffix == ".safetensors" else WEIGHTS_FILE))
    with naming_packages([card]):
        return _assemble(card, state, read, path)


def _assemble(card: ModelCard, state: State, read: Read, where: Path) -> TrainedModel:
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
    with blank_unless(model_plug_ins(card.architecture)):
        model = CaptionModel(card.architecture).eval()
    load_strictly(model, own, where)
    return TrainedModel(card, restore_encoder(card.encoder, encoder, where), model, _tokenizer(card, read), objective)


def _tokenizer(card: ModelCard, read: Read) -> CaptionTokenizer:
    data, where = read(TOKENIZER_FILE)
    return CaptionTokenizer.parse(data, card.architecture.vocabulary, where)
