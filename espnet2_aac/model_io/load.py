"""Opening a model of any kind. Nothing in a model's files is run as code.

A card's sizes against its weights' shapes, before anything of those sizes is built.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from espnet2_aac.config import flatten
from espnet2_aac.config.model import RELEASE_FILES, streams_of
from espnet2_aac.errors import AacError
from espnet2_aac.model import FUSIONS
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.model_io.card import CARD_FILE, ENCODER_FILE, TOKENIZER_FILE, WEIGHTS_FILE, ModelCard, parse_card
from espnet2_aac.model_io.encoder import encoder_digest, encoder_state, restore_encoder
from espnet2_aac.model_io.files import Read, locate_model, readers
from espnet2_aac.model_io.plug_ins import Allowed, model_plug_ins, naming_packages, require_trusted
from espnet2_aac.model_io.release import load_release
from espnet2_aac.model_io.tokenizer import CaptionTokenizer
from espnet2_aac.model_io.trained import TrainedModel, member_names, require_fit
from espnet2_aac.pretrained.weights import (
    State,
    blank_unless,
    load_checkpoint,
    load_strictly,
    state_from_bytes,
    with_prefix,
)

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


_LAYERS = re.compile(r"(^|[._])layers?$")
_SIZES = re.compile(r"(width|size|kernel|steps|tokens|channels|buckets|heads|dim|d_model|positions|bins)$")


def _require_possible(settings: dict[str, object], state: State, where: object) -> None:
    """A count of layers needs as many tensors, and a size needs a tensor with at least as many values.

    That bounds what is built by what is stored. The exact shapes are compared once the model is there.
    """
    largest = max((tensor.numel() for tensor in state.values()), default=0)
    for key, value in flatten(settings).items():
        limit = len(state) if _LAYERS.search(key) else largest if _SIZES.search(key) else None
        if isinstance(value, int) and limit is not None and value > limit:
            raise AacError(f"{where}: the weights do not fit the model, whose card has {key} = {value:,}")


def require_model_shapes(card: ModelCard, state: State, where: object) -> None:
    """Of the built-in parts. The sizes of a plug-in mean what its author likes."""
    architecture, conf = card.architecture, card.architecture.model_conf
    expected = {
        "downsample.weight": (conf.width, architecture.feature_size, conf.kernel),
        "memory_positions.weight": (conf.max_steps + 2, conf.width),
    }
    if fusion := architecture.fusion:  # it has its own downsampler, and may stretch the memory
        expected = {}
        own = fusion.conf if fusion.name.lower() in FUSIONS.built_in else {}
        sizes = {"feature_size": architecture.feature_size, "width": conf.width, "kernel": conf.kernel}
        _require_possible(sizes | {"max_steps": conf.max_steps, "layers": len(fusion.sizes), **own}, state, where)
    if architecture.embedding_size is not None:
        expected["embedding_head.3.weight"] = architecture.embedding_size, conf.embedding_hidden_size
    if architecture.decoder.lower() == "bart":
        expected["decoder.bart.embed_tokens.weight"] = architecture.vocab_size, conf.width
        _require_possible({"decoder_conf": architecture.decoder_conf}, state, where)
    if architecture.postencoder.lower() == "conformer":
        _require_possible({"postencoder_conf": architecture.postencoder_conf}, state, where)
    for key, shape in expected.items():
        if (found := tuple(state[key].shape) if key in state else None) != shape:
            raise AacError(f"{where}: the weights do not fit the model: {key} is {found}, and its card says {shape}")
    if card.encoder.output_size != architecture.feature_size:
        raise AacError(f"{where}: its card has two sizes for the encoder's output")


def require_encoder_shapes(card: ModelCard, state: State, where: object) -> None:
    for stream in streams_of(card.encoder.name, card.encoder.conf):
        _require_stream_shapes(stream.encoder.lower(), dict(stream.encoder_conf), state, where)


def _require_stream_shapes(name: str, conf: dict[str, Any], state: State, where: object) -> None:
    if name in ("beats", "cnn14"):
        # BEATs counts blocks that are not built.
        sizes = {key: size for key, size in dict(conf.pop("sizes", None) or {}).items() if key != "layers"}
        _require_possible({"encoder_conf": conf | sizes}, state, where)
    elif name == "transformers":
        # Its config also describes a decoder and blocks that were dropped, so only the absurd is refused.
        for key, value in flatten(conf).items():
            if isinstance(value, int) and value > (
                1000 if _LAYERS.search(key) else 10**6 if _SIZES.search(key) else value
            ):
                raise AacError(f"{where}: the weights do not fit the model, whose card has {key} = {value:,}")
