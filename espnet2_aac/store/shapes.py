"""A card's sizes against its weights' shapes, before anything of those sizes is built."""

import re
from typing import Any

from espnet2_aac.config import flatten
from espnet2_aac.errors import AacError
from espnet2_aac.fileio.weights import State
from espnet2_aac.model import FUSIONS
from espnet2_aac.settings.model import streams_of
from espnet2_aac.store.card import ModelCard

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
