"""The BEATs audio encoder (Chen et al., 2023), up to the block whose output the captioner uses.

Its weights are read as Microsoft published them, alone or inside the authors' released captioner.

A GPU encodes a padded batch at once. A CPU encodes one clip and one head at a time, which fit its cache. Either way,
padding does not change a clip's features.
"""

import math
import re
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchaudio.compliance import kaldi

from espnet2_aac.config import Conf
from espnet2_aac.config.model import RELEASE_FILES, RELEASED_MODEL
from espnet2_aac.config.validation import require
from espnet2_aac.encoders.base import AudioEncoder, Augment, chosen_layers, pad
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained import Asset
from espnet2_aac.pretrained.hub import fetch, hub_asset
from espnet2_aac.pretrained.hub_layouts import Selection
from espnet2_aac.pretrained.weights import State, load_strictly, load_torch_file, with_prefix

_MEL_BINS = 128
_PATCH = 16  # a patch is this many frames long and this many bins high
_FBANK_MEAN, _FBANK_STD = 15.41663, 6.55582
_FRAME, _HOP = 400, 160  # samples
_CPU_TOKENS = 384  # per feed-forward call, so that its activations fit a CPU's cache
_MIN_SAMPLES = _FRAME + (_PATCH - 1) * _HOP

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
        """Refuse sizes that are not positive or do not divide the width."""
        require(min(vars(self).values()) > 0, "every size must be above 0")
        require(self.width % self.heads == 0, "width must be a multiple of heads")
        require(self.width % self.position_groups == 0, "width must be a multiple of position_groups")


class Beats(AudioEncoder):
    """The paper's audio encoder: a Transformer over 16 × 16 patches of a filterbank, 8 tokens every 0.16 s.

    Args:
        checkpoint: Microsoft's `.pt` file, or the authors' captioner as a folder or hub id. None leaves the encoder
            untrained.
        layer: The block whose output is returned, counted from 1. Later blocks are not built. The outputs of a list of
            blocks are concatenated.
        sizes: The sizes of an untrained encoder. A checkpoint brings its own.
    """

    sample_rate = 16000
    bands = _MEL_BINS // _PATCH

    def __init__(
        self, checkpoint: str | None = RELEASED_MODEL, layer: int | list[int] = 10, sizes: BeatsSizes | None = None
    ) -> None:
        super().__init__()
        state = None
        if checkpoint is not None:
            if sizes is not None:
                raise AacError("encoder_conf: 'sizes' is for 'checkpoint: none'; a checkpoint has its own")
            sizes, state = _read_checkpoint(checkpoint)
        self.sizes = sizes = sizes or BeatsSizes()
        self.layer, self._layers = layer, chosen_layers(layer, sizes.layers)

        self.patch_embedding = nn.Conv2d(1, sizes.patch_width, _PATCH, stride=_PATCH, bias=False)
        self.patch_norm = nn.LayerNorm(sizes.patch_width)
        same_width = sizes.patch_width == sizes.width
        self.projection = nn.Identity() if same_width else nn.Linear(sizes.patch_width, sizes.width)
        self.position = _ConvPosition(sizes)
        self.position_norm = nn.LayerNorm(sizes.width)
        self.relative_bias = nn.Embedding(sizes.buckets, sizes.heads)
        self.blocks = nn.ModuleList(_Block(sizes) for _ in range(self._layers[-1]))
        if state is not None:
            load_strictly(self, keep_blocks(state, len(self.blocks)), checkpoint)

    @staticmethod
    def assets(conf: Conf) -> list[Asset]:
        """List the checkpoint as a download, unless the encoder is untrained."""
        return [] if conf["checkpoint"] is None else [hub_asset(conf["checkpoint"], _layout)]

    def output_size(self) -> int:
        """Return the width of a token, which grows with the number of chosen layers."""
        return self.sizes.width * len(self._layers)

    def portable_conf(self) -> Conf:
        """Return the settings that build the same network without reading any file."""
        return {"checkpoint": None, "layer": self.layer, "sizes": asdict(self.sizes)}

    def forward(self, wave: Tensor, lengths: Tensor, augment: Augment | None = None) -> tuple[Tensor, Tensor]:
        """Encode padded waveforms (B, N) into padded tokens (B, P, D) and their lengths."""
        samples = lengths.tolist()
        if min(samples) < _MIN_SAMPLES:
            raise AacError(f"too short for BEATs, which needs {_MIN_SAMPLES / self.sample_rate} s")
        spectrograms = [augment(clip) if augment else clip for clip in _spectrograms(wave, samples)]
        kernel = self.position.kernel()
        if wave.is_cpu:
            return pad([self._encode([clip], kernel)[0] for clip in spectrograms])
        return pad(self._encode(spectrograms, kernel))

    def _encode(self, spectrograms: list[Tensor], kernel: Tensor) -> list[Tensor]:
        """Turn spectrograms (frames, bins) into tokens (P, D), ordered as 8 × time index + band index."""
        counts = [len(clip) // _PATCH * self.bands for clip in spectrograms]
        patches = self.patch_embedding(pad_sequence(spectrograms, batch_first=True)[:, None]).flatten(2).mT
        x, bias, padding = self.projection(self.patch_norm(patches)), self._position_bias(max(counts)), None
        if min(counts) < max(counts):
            padding = torch.arange(x.size(1), device=x.device) >= torch.tensor(counts, device=x.device)[:, None]
            x = x.masked_fill(padding[..., None], 0)
        x, outputs = self.position_norm(x + self.position(x, kernel)), []
        for number, block in enumerate(self.blocks, 1):
            x = block(x, bias, padding)
            if number in self._layers:
                outputs.append(x)
        return [clip[:count] for clip, count in zip(torch.cat(outputs, dim=2), counts, strict=True)]

    def _position_bias(self, tokens: int) -> Tensor:
        """Return the attention's relative position bias (heads, P, P), with the queries in reverse order.

        In that order it is a view of 2P numbers for each head, and needs no memory of its own.
        """
        offset = torch.arange(1 - tokens, tokens, device=self.relative_bias.weight.device)  # key − query
        distance = offset.abs()
        per_side = self.sizes.buckets // 2
        exact = per_side // 2  # nearer than this, each distance has its own bucket
        scaled = torch.log(distance.clamp(min=1) / exact) / math.log(self.sizes.max_distance / exact)
        far = (exact + (scaled * (per_side - exact)).long()).clamp(max=per_side - 1)
        bucket = torch.where(distance < exact, distance, far) + per_side * (offset > 0)
        return self.relative_bias(bucket).T.contiguous().unfold(1, tokens, 1)


def _read_checkpoint(source: str) -> tuple[BeatsSizes, State]:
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


def _layout(files: Selection) -> None:
    """Select the files of the authors' release in a hub repository."""
    files.need(RELEASE_FILES)


def _block_index(key: str) -> int:
    """Return the number of the block that a tensor's name belongs to, or −1 if it is outside the blocks."""
    return int(key.split(".")[1]) if key.startswith("blocks.") else -1


def _spectrograms(wave: Tensor, samples: list[int]) -> list[Tensor]:
    """Compute each clip's normalised log-mel filterbank (frames, bins) from a padded batch of waveforms.

    A frame depends only on its own samples, so one call takes all the clips end to end.
    """
    wave = F.pad(wave.float(), (0, -wave.size(1) % _HOP))
    with torch.autocast(wave.device.type, enabled=False):  # the power overflows 16-bit floats
        fbank = kaldi.fbank(wave.reshape(1, -1) * 2**15, num_mel_bins=_MEL_BINS)
    fbank, step = (fbank - _FBANK_MEAN) / (2 * _FBANK_STD), wave.size(1) // _HOP
    return [fbank[row * step :][: 1 + (count - _FRAME) // _HOP] for row, count in enumerate(samples)]


class _ConvPosition(nn.Module):
    """BEATs' position embedding: a grouped convolution over the tokens, weight-normed at each kernel position."""

    def __init__(self, sizes: BeatsSizes) -> None:
        super().__init__()
        self.groups = sizes.position_groups
        direction = torch.randn(sizes.width, sizes.width // self.groups, sizes.position_kernel)
        direction *= math.sqrt(4 / (sizes.position_kernel * sizes.width))
        self.weight_v = nn.Parameter(direction)
        self.weight_g = nn.Parameter(direction.norm(dim=(0, 1), keepdim=True))
        self.bias = nn.Parameter(torch.zeros(sizes.width))

    def kernel(self) -> Tensor:
        """Return the weight-normed kernel, (width, width / groups, 1, taps)."""
        weight = self.weight_v * (self.weight_g / self.weight_v.square().sum((0, 1), keepdim=True).sqrt())
        return weight[:, :, None]

    def forward(self, x: Tensor, kernel: Tensor) -> Tensor:
        """Return the position embedding of tokens (B, P, D), in the same shape.

        They are convolved as a one-row image with its channels last, the layout in which oneDNN is quickest.
        """
        y = F.conv2d(x[:, None].permute(0, 3, 1, 2), kernel, self.bias, 1, (0, kernel.size(3) // 2), 1, self.groups)
        return F.gelu(y[:, :, 0, : x.size(1)].mT)


class _Block(nn.Module):
    """A post-norm DeepNorm Transformer block, which gates the shared relative bias by its queries."""

    def __init__(self, sizes: BeatsSizes) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.residual_scale = (2 * sizes.layers) ** 0.25  # counts the blocks that are not built, too
        self.qkv = nn.Linear(sizes.width, 3 * sizes.width)
        self.gate = nn.Linear(sizes.width // sizes.heads, 8)
        self.gate_scale = nn.Parameter(torch.ones(1, sizes.heads, 1, 1))
        self.out = nn.Linear(sizes.width, sizes.width)
        self.attention_norm = nn.LayerNorm(sizes.width)
        self.fc1 = nn.Linear(sizes.width, sizes.ffn_size)
        self.fc2 = nn.Linear(sizes.ffn_size, sizes.width)
        self.final_norm = nn.LayerNorm(sizes.width)

    def forward(self, x: Tensor, bias: Tensor, padding: Tensor | None) -> Tensor:
        """Apply attention and the feed-forward layer to tokens (B, P, D). `padding` (B, P) is True at padding."""
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # each (B, heads, P, d)
        update, reset = self.gate(q).unflatten(-1, (2, 4)).sum(-1).sigmoid().chunk(2, dim=-1)
        q, gate = q.flip(2), (update * (reset * self.gate_scale - 1) + 2).flip(2)  # `bias` has its queries in reverse
        if x.is_cpu:
            heads = zip(q[0] * q.size(3) ** -0.5, k[0], v[0], gate[0], bias, strict=True)
            attended = torch.cat([_attend(*head) for head in heads], dim=1)[None]
        else:
            mask = (gate * bias).contiguous()
            mask = mask if padding is None else mask.masked_fill_(padding[:, None, None], -math.inf)
            attended = F.scaled_dot_product_attention(q, k, v, mask.to(q.dtype)).transpose(1, 2).flatten(2)
        x = self.attention_norm(self.out(attended.flip(1)).add(x, alpha=self.residual_scale))
        if x.is_cpu:
            return torch.cat([self._feed_forward(part) for part in x.split(_CPU_TOKENS, dim=1)], dim=1)
        return self._feed_forward(x)

    def _feed_forward(self, x: Tensor) -> Tensor:
        """Apply the block's feed-forward layers, with their residual connection and normalisation."""
        return self.final_norm(self.fc2(F.gelu(self.fc1(x))).add(x, alpha=self.residual_scale))


def _attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, bias: Tensor) -> Tensor:
    """Compute one head's attention on a CPU, with the gated position bias added to its scores.

    Written as two `linear` calls, it gets `Arithmetic`'s kernels, which beat PyTorch's fused attention.
    """
    scores = F.linear(q, k).float().addcmul_(gate, bias)
    return F.linear(torch.softmax(scores, 1, out=None if scores.requires_grad else scores), v.contiguous().T)
