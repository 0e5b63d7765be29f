"""Reads BEATs' weights as Microsoft published them, alone or inside the authors' released captioner."""

import re
from dataclasses import dataclass

import torch

from espnet2_aac.config import Conf
from espnet2_aac.config.model import RELEASE_FILES
from espnet2_aac.config.validation import require
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained import Asset
from espnet2_aac.pretrained.hub import fetch, hub_asset
from espnet2_aac.pretrained.hub_layouts import Selection
from espnet2_aac.pretrained.weights import State, load_torch_file, with_prefix

# Variants that Microsoft's code can build, that no published checkpoint uses, and that shapes do not show.
_REQUIRED_CFG = {"activation_fn": "gelu", "deep_norm": True, "layer_norm_first": False}
_RENAMES = {
    r"^layer_norm\.": "patch_norm.",
    r"^post_extract_proj\.": "projection.",
    r"^encoder\.pos_conv\.0\.": "position.",
    r"^encoder\.layer_norm\.": "position_norm.",
    r"^encoder\.layers\.0\.self_attn\.relative_attention_bias\.": "relative_bias.",
    r"^encoder\.layers\.": "blocks.",
    r"self_attn\.grep_linear": "gate",
    r"self_attn\.grep_a": "gate_scale",
    r"self_attn\.out_proj": "out",
    r"self_attn_layer_norm": "attention_norm",
    r"final_layer_norm": "final_norm",
}
# The AudioSet classifier, and the later blocks' references to the first one's bias.
_UNUSED = r"predictor\..*|blocks\.\d+\.self_attn\.relative_attention_bias\.weight"


@dataclass(frozen=True)
class BeatsSizes:
    """The sizes of a BEATs network. The defaults are those of the published checkpoints."""

    patch_width: int = 512
    width: int = 768
    ffn_size: int = 3072
    heads: int = 12
    layers: int = 12
    position_kernel: int = 128
    position_groups: int = 16
    buckets: int = 320
    max_distance: int = 800

    def __post_init__(self) -> None:
        require(min(vars(self).values()) > 0, "every size must be above 0")
        require(self.width % self.heads == 0, "width must be a multiple of heads")
        require(self.width % self.position_groups == 0, "width must be a multiple of position_groups")


def _layout(files: Selection) -> None:
    """Select the files of the authors' release in a hub repository."""
    files.need(RELEASE_FILES)


def beats_asset(source: str) -> Asset:
    """Describe the download that a BEATs checkpoint needs."""
    return hub_asset(source, _layout)


def read_beats(source: str) -> tuple[BeatsSizes, State]:
    """Read BEATs' sizes and weights from a checkpoint file, a release folder or a hub id."""
    path = fetch(source, _layout)
    path = path / "pytorch_model.bin" if path.is_dir() else path
    content = load_torch_file(path)
    if "cfg" in content and "model" in content:
        return convert_beats(content["model"], content["cfg"], path)
    return convert_beats(with_prefix(content, "encoder."), {}, path)


def convert_beats(published: State, cfg: Conf, where: object) -> tuple[BeatsSizes, State]:
    """Rename Microsoft's tensors to those of our `Beats`, and infer the network's sizes from their shapes.

    Raises:
        AacError: The tensors are no whole BEATs, or `cfg` names a variant that we do not build.
    """
    for key, value in _REQUIRED_CFG.items():
        if cfg.get(key, value) != value:
            raise AacError(f"{where}: a BEATs with {key} = {cfg[key]!r} is not supported")
    state = {}
    for key, tensor in published.items():
        for old, new in _RENAMES.items():
            key = re.sub(old, new, key)
        if not re.fullmatch(_UNUSED, key):
            state[key] = tensor
    try:
        width, per_group, kernel = state["position.weight_v"].shape
        buckets, heads = state["relative_bias.weight"].shape
        sizes = BeatsSizes(
            patch_width=len(state["patch_embedding.weight"]),
            width=width,
            ffn_size=len(state["blocks.0.fc1.weight"]),
            heads=heads,
            layers=cfg.get("encoder_layers", 1 + max(map(_block_index, state))),
            position_kernel=kernel,
            position_groups=width // per_group,
            buckets=buckets,
            max_distance=cfg.get("max_distance", BeatsSizes.max_distance),
        )
        for block in range(sizes.layers):
            for kind in ("weight", "bias"):
                parts = [state.pop(f"blocks.{block}.self_attn.{name}_proj.{kind}") for name in "qkv"]
                state[f"blocks.{block}.qkv.{kind}"] = torch.cat(parts)
    except KeyError as error:
        raise AacError(f"{where}: not a whole BEATs checkpoint: the tensor {error} is missing") from error
    except (ValueError, RuntimeError) as error:
        raise AacError(f"{where}: not a BEATs checkpoint: its tensors do not fit together") from error
    return sizes, state


def keep_blocks(state: State, count: int) -> State:
    """Drop the weights of all Transformer blocks after the first `count`."""
    return {key: tensor for key, tensor in state.items() if _block_index(key) < count}


def _block_index(key: str) -> int:
    """Return the number of the block that a tensor's name belongs to, or −1 if it is outside the blocks."""
    return int(key.split(".")[1]) if key.startswith("blocks.") else -1
