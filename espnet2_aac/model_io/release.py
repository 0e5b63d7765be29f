"""Loads the authors' released captioner from its `config.json` and `pytorch_model.bin`."""

import re
from dataclasses import asdict
from pathlib import Path

import torch

from espnet2_aac.config import Conf
from espnet2_aac.config.model import Architecture, BartConf, ModelConf
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.data.formats import parse_json
from espnet2_aac.encoders.base import build_encoder
from espnet2_aac.encoders.beats import convert_beats, keep_blocks
from espnet2_aac.errors import AacError
from espnet2_aac.model.caption_model import POSITION_OFFSET, CaptionModel
from espnet2_aac.model_io.card import EmbedderCard, ModelCard
from espnet2_aac.model_io.pack import describe_encoder
from espnet2_aac.model_io.tokenizer import CaptionTokenizer
from espnet2_aac.model_io.trained import TrainedModel
from espnet2_aac.pretrained.weights import BlankParameters, State, load_strictly, load_torch_file, with_prefix

_RENAMES = {
    "downsample_conv.": "downsample.",
    "postencoder.": "postencoder.encoder.",
    "encoder_embed_mlp.fc1.": "embedding_head.0.",
    "encoder_embed_mlp.bn.": "embedding_head.1.",
    "encoder_embed_mlp.fc2.": "embedding_head.3.",
    "cross_embed_positions.": "memory_positions.",
    "decoder.": "decoder.bart.",
}
_ELSEWHERE_OR_UNUSED = ("encoder.", "postencoder.pos_conv_embed.", "lm_head.", "final_logits_bias")
# Variants of the authors' code that their released model does not use, and that shapes do not show.
_REQUIRED_CONFIG = {"activation_function": "gelu", "scale_embedding": False, "use_weighted_encoder_repr": False}


def load_release(folder: Path) -> TrainedModel:
    """Load the authors' release from a folder as a `TrainedModel`, with the tokenizer of `facebook/bart-base`.

    Raises:
        AacError: The files are not in the release's format, or use a variant of the authors' code that we lack.
    """
    config_path, path = folder / "config.json", folder / "pytorch_model.bin"
    config, published = parse_json(config_path.read_bytes(), config_path), load_torch_file(path)
    for key, value in _REQUIRED_CONFIG.items():
        if config.get(key, value) != value:
            raise AacError(f"{config_path}: a model with {key} = {config[key]!r} is not supported")
    try:
        architecture, state = _infer_architecture(config, published), _rename(published)
        layer = config["encoder_repr_layer_idx"]
        if not torch.equal(published["lm_head.weight"], published["decoder.embed_tokens.weight"]):
            raise AacError(f"{path}: its output matrix is not tied to its embedding, which is not supported")
    except (KeyError, ValueError) as error:
        raise AacError(f"{folder}: not in the format of the authors' release: {error} is missing or wrong") from error

    sizes, encoder_state = convert_beats(with_prefix(published, "encoder."), {}, path)
    with BlankParameters():
        encoder = build_encoder("beats", {"checkpoint": None, "layer": layer, "sizes": asdict(sizes)})
        model = CaptionModel(architecture).eval()
    load_strictly(encoder, keep_blocks(encoder_state, layer), path)
    load_strictly(model, state, path)
    size = architecture.embedding_size
    embedder = EmbedderCard("instructor", {}, size) if size else None
    card = ModelCard(architecture, describe_encoder("beats", {}, encoder), embedder)
    return TrainedModel(card, encoder, model, CaptionTokenizer.from_pretrained(TrainConfig.tokenizer))


def _rename(published: State) -> State:
    """Give the release's tensors the names of a `CaptionModel`'s, leaving out BEATs and the unused ones."""
    state = {"decoder.output_bias": published["final_logits_bias"].flatten()}
    for key, tensor in published.items():
        if not key.startswith(_ELSEWHERE_OR_UNUSED):
            old = next((prefix for prefix in _RENAMES if key.startswith(prefix)), "")
            state[_RENAMES.get(old, "") + key.removeprefix(old)] = tensor
    return state


def _infer_architecture(config: Conf, published: State) -> Architecture:
    """Infer the model's sizes from the shapes of the release's tensors, since its config lacks most of them."""

    def layers(prefix: str) -> int:
        """Count the layers that the release's tensors have under the module `prefix`."""
        return len({match[1] for key in published if (match := re.match(rf"{prefix}\.layers\.(\d+)", key))})

    width, feature_size, kernel = published["downsample_conv.weight"].shape
    head = published.get("encoder_embed_mlp.fc2.weight")
    embedding_size, hidden_size = (None, ModelConf.embedding_hidden_size) if head is None else head.shape
    return Architecture(
        feature_size=feature_size,
        embedding_size=embedding_size,
        vocab_size=len(published["decoder.embed_tokens.weight"]),
        model_conf=ModelConf(
            width=width,
            downsample_stride=config["encoder_downsample_rate"],
            downsample_kernel=kernel,
            max_steps=len(published["cross_embed_positions.weight"]) - POSITION_OFFSET,
            embedding_hidden_size=hidden_size,
        ),
        postencoder_conf={
            "layers": layers("postencoder"),
            "heads": len(published["postencoder.layers.0.self_attn.pos_bias_u"]),
            "ffn_size": len(published["postencoder.layers.0.ffn1.intermediate_dense.weight"]),
            "kernel_size": published["postencoder.layers.0.conv_module.depthwise_conv.weight"].size(2),
        },
        decoder_conf=asdict(
            BartConf(
                layers=layers("decoder"),
                heads=config["decoder_attention_heads"],
                ffn_size=len(published["decoder.layers.0.fc1.weight"]),
                max_tokens=len(published["decoder.embed_positions.weight"]) - POSITION_OFFSET,
            )
        ),
    )
