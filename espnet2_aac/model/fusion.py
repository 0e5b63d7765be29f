"""Trained ways from several streams of tokens to one sequence of steps, in place of the paper's downsampler.

A fusion is built as `Class(sizes, model_conf, **conf)`. It gets the streams (B, P, size), which share their time axis
and `lengths`, and gives steps (B, T, width) and their lengths. T may be `stretch` times the downsampler's.
"""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from espnet2_aac.config.model import ModelConf
from espnet2_aac.encoders.base import pad, unpad


class _Downsampler(nn.Module):
    def __init__(self, size: int, conf: ModelConf) -> None:
        super().__init__()
        self.conv, self._conf = nn.Conv1d(size, conf.width, conf.kernel, conf.downsample_stride), conf

    def forward(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.conv(tokens.transpose(1, 2)).transpose(1, 2), self._conf.steps(lengths)


class AlongFeatures(nn.Module):
    """Each stream is normalised, and an MLP of two layers mixes them. Its second layer is the downsampler."""

    def __init__(self, sizes: Sequence[int], model_conf: ModelConf, hidden_size: PositiveInt | None = None) -> None:
        super().__init__()
        self.norms = nn.ModuleList(map(nn.LayerNorm, sizes))
        self.mix = nn.Sequential(nn.Linear(sum(sizes), hidden_size := hidden_size or max(sizes)), nn.GELU())
        self.downsample = _Downsampler(hidden_size, model_conf)

    def forward(self, streams: Sequence[Tensor], lengths: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat([norm(stream) for norm, stream in zip(self.norms, streams, strict=True)], dim=2)
        return self.downsample(self.mix(joined), lengths)


class AlongTime(nn.Module):
    """Each stream is normalised and has a downsampler of its own. A clip's streams are then laid end to end."""

    def __init__(self, sizes: Sequence[int], model_conf: ModelConf) -> None:
        super().__init__()
        self.norms = nn.ModuleList(map(nn.LayerNorm, sizes))
        self.downsamplers = nn.ModuleList(_Downsampler(size, model_conf) for size in sizes)
        self.stretch = len(sizes)

    def forward(self, streams: Sequence[Tensor], lengths: Tensor) -> tuple[Tensor, Tensor]:
        parts = zip(self.downsamplers, self.norms, streams, strict=True)
        steps = [unpad(*downsample(norm(stream), lengths)) for downsample, norm, stream in parts]
        return pad([torch.cat(clip) for clip in zip(*steps, strict=True)])
