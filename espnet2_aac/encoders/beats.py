"""BEATs (Chen et al., 2023), up to the block whose output the captioner uses.

The clips of a batch are laid end to end rather than padded: the linear layers see all tokens at once, and
attention sees one clip at a time. So no mask is needed, and a clip's features cannot depend on its batch.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.compliance import kaldi

from espnet2_aac.config import Conf
from espnet2_aac.encoders.base import AudioEncoder, Augment, chosen_layers, pad, unpad
from espnet2_aac.encoders.beats_checkpoint import BeatsSizes, beats_asset, keep_blocks, read_beats
from espnet2_aac.errors import AacError
from espnet2_aac.fileio.assets import Asset
from espnet2_aac.fileio.weights import load_strictly
from espnet2_aac.kernels import Linear
from espnet2_aac.settings.model import RELEASED_MODEL

_MEL_BINS = 128
_PATCH = 16  # frames and bins
_FBANK_MEAN, _FBANK_STD = 15.41663, 6.55582
_MIN_SAMPLES = 400 + (_PATCH - 1) * 160


class Beats(AudioEncoder):
    """
    Args:
        checkpoint: Microsoft's `.pt` file, or the authors' captioner as a folder or hub id.
            None leaves the encoder untrained.
        layer: the block whose output is returned, counted from 1. Later ones are not built.
            The outputs of a list of blocks lie side by side.
        sizes: of an untrained encoder. A checkpoint brings its own.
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
            sizes, state = read_beats(checkpoint)
        self.sizes = sizes = sizes or BeatsSizes()
        self.layer, self._layers = layer, chosen_layers(layer, sizes.layers)

        self.patch_embedding = nn.Conv2d(1, sizes.patch_width, _PATCH, stride=_PATCH, bias=False)
        self.patch_norm = nn.LayerNorm(sizes.patch_width)
        same_width = sizes.patch_width == sizes.width
        self.projection = nn.Identity() if same_width else Linear(sizes.patch_width, sizes.width)
        self.position = _ConvPosition(sizes)
        self.position_norm = nn.LayerNorm(sizes.width)
        self.relative_bias = nn.Embedding(sizes.buckets, sizes.heads)
        self.blocks = nn.ModuleList(_Block(sizes) for _ in range(self._layers[-1]))
        if state is not None:
            load_strictly(self, keep_blocks(state, len(self.blocks)), checkpoint)

    @staticmethod
    def assets(conf: Conf) -> list[Asset]:
        return [] if conf["checkpoint"] is None else [beats_asset(conf["checkpoint"])]

    def output_size(self) -> int:
        return self.sizes.width * len(self._layers)

    def portable_conf(self) -> Conf:
        return {"checkpoint": None, "layer": self.layer, "sizes": asdict(self.sizes)}

    def forward(self, wave: Tensor, lengths: Tensor, augment: Augment | None = None) -> tuple[Tensor, Tensor]:
        clips = [self._embed(clip, augment) for clip in unpad(wave, lengths)]
        counts = [len(clip) for clip in clips]
        bias = self._bias(max(counts))
        x, outputs = torch.cat(clips), []
        for number, block in enumerate(self.blocks, 1):
            x = block(x, counts, bias)
            outputs += [x] * (number in self._layers)
        return pad(torch.cat(outputs, dim=1).split(counts))

    def _embed(self, wave: Tensor, augment: Augment | None) -> Tensor:
        """Samples (N,) to tokens (P, D), where token = 8 × time index + band index."""
        if len(wave) < _MIN_SAMPLES:
            raise AacError(f"too short for BEATs, which needs {_MIN_SAMPLES / self.sample_rate} s")
        with torch.autocast(wave.device.type, enabled=False):  # the power overflows 16-bit floats
            fbank = kaldi.fbank(wave.float()[None] * 2**15, num_mel_bins=_MEL_BINS)
            fbank = (fbank - _FBANK_MEAN) / (2 * _FBANK_STD)
            if augment is not None:
                fbank = augment(fbank)
        patches = self.patch_embedding(fbank[None, None])[0].flatten(1).T
        x = self.projection(self.patch_norm(patches))
        return self.position_norm(x + self.position(x))

    def _bias(self, tokens: int) -> Tensor:
        """The relative bias (heads, P, P). Its top left corner is that of a shorter clip."""
        offset = torch.arange(1 - tokens, tokens, device=self.relative_bias.weight.device)  # key − query
        distance = offset.abs()
        per_side = self.sizes.buckets // 2
        exact = per_side // 2  # nearer than this, each distance has its own bucket
        scaled = torch.log(distance.clamp(min=1) / exact) / math.log(self.sizes.max_distance / exact)
        far = (exact + (scaled * (per_side - exact)).long()).clamp(max=per_side - 1)
        bucket = torch.where(distance < exact, distance, far) + per_side * (offset > 0)
        return self.relative_bias(bucket).T.contiguous().unfold(1, tokens, 1).flip(1).contiguous()


class _ConvPosition(nn.Module):
    """A grouped convolution over the tokens, weight-normed at each kernel position."""

    def __init__(self, sizes: BeatsSizes) -> None:
        super().__init__()
        self.groups = sizes.position_groups
        direction = torch.randn(sizes.width, sizes.width // self.groups, sizes.position_kernel)
        direction *= math.sqrt(4 / (sizes.position_kernel * sizes.width))
        self.weight_v = nn.Parameter(direction)
        self.weight_g = nn.Parameter(direction.norm(dim=(0, 1), keepdim=True))
        self.bias = nn.Parameter(torch.zeros(sizes.width))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight_v * (self.weight_g / self.weight_v.square().sum((0, 1), keepdim=True).sqrt())
        y = F.conv1d(x.T[None], weight, self.bias, padding=weight.size(2) // 2, groups=self.groups)
        return F.gelu(y[0, :, : len(x)]).T


class _Block(nn.Module):
    """A post-norm DeepNorm Transformer block, which gates the shared relative bias by its queries."""

    def __init__(self, sizes: BeatsSizes) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.residual_scale = (2 * sizes.layers) ** 0.25  # counts the blocks that are not built, too
        self.qkv = Linear(sizes.width, 3 * sizes.width)
        self.gate = nn.Linear(sizes.width // sizes.heads, 8)
        self.gate_scale = nn.Parameter(torch.ones(1, sizes.heads, 1, 1))
        self.out = Linear(sizes.width, sizes.width)
        self.attention_norm = nn.LayerNorm(sizes.width)
        self.fc1 = Linear(sizes.width, sizes.ffn_size)
        self.fc2 = Linear(sizes.ffn_size, sizes.width)
        self.final_norm = nn.LayerNorm(sizes.width)

    def forward(self, x: Tensor, counts: Sequence[int], bias: Tensor) -> Tensor:
        """`x` (ΣP, D) holds clips of `counts` tokens."""
        attended = torch.cat([self._attend(clip, bias) for clip in self.qkv(x).split(list(counts))])
        x = self.attention_norm(self.out(attended).add(x, alpha=self.residual_scale))
        return self.final_norm(self.fc2(F.gelu(self.fc1(x))).add(x, alpha=self.residual_scale))

    def _attend(self, qkv: Tensor, bias: Tensor) -> Tensor:
        tokens = len(qkv)
        q, k, v = qkv.view(1, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)  # each (1, heads, P, d)
        update, reset = self.gate(q).unflatten(-1, (2, 4)).sum(-1).sigmoid().chunk(2, dim=-1)
        gate = update * (reset * self.gate_scale - 1) + 2
        # On a CPU one head's gated bias stays in the cache, where that of all heads would not.
        at_once = 1 if q.is_cpu else self.heads
        groups = (part.split(at_once, dim=1) for part in (q, k, v, gate, bias[None, :, :tokens, :tokens]))
        heads = [
            F.scaled_dot_product_attention(q, k, v, (gate * bias).to(q.dtype))
            for q, k, v, gate, bias in zip(*groups, strict=True)
        ]
        return torch.cat(heads, dim=1)[0].transpose(0, 1).flatten(1)
