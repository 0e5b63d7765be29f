"""SpecAugment through ESPnet's implementation. Its masks are drawn on the CPU, so that a GPU is never waited for."""

from typing import Any

import torch
from espnet2.layers.mask_along_axis import mask_along_axis
from espnet2.layers.time_warp import time_warp
from torch import Tensor

from espnet2_aac.settings.training import SpecAugConf
from espnet2_aac.validation import build


class SpecAugment:
    def __init__(self, **conf: Any) -> None:
        self._conf = build(SpecAugConf, conf, "specaug_conf")

    def spectrogram(self, spectrogram: Tensor) -> Tensor:
        """The paper's, on a normalised (frames, bins): a time warp, then frequency and time masks of zeros."""
        conf, (frames, bins) = self._conf, spectrogram.shape
        if conf.time_warp_window:
            spectrogram = time_warp(spectrogram[None].clone(), conf.time_warp_window, "bicubic")[0]
        kept_bins = _kept(bins, conf.freq_masks, int(conf.freq_mask_ratio * bins))
        kept_frames = _kept(frames, conf.time_masks, int(conf.time_mask_ratio * frames))
        return spectrogram * _beside(kept_bins, spectrogram) * _beside(kept_frames, spectrogram)[:, None]

    def tokens(self, grid: Tensor) -> Tensor:
        """The stand-in where there is no spectrogram: the same masks on the tokens (steps, bands, D)."""
        conf, (steps, bands, _) = self._conf, grid.shape
        # ESPnet's masks never reach the last row and column.
        kept_bands = _kept(bands + 1, conf.freq_masks, int(conf.freq_mask_ratio * bands) + 1)[:-1]
        kept_steps = _kept(steps + 1, conf.time_masks, int(conf.time_mask_ratio * steps))[:-1]
        return grid * _beside(kept_steps[:, None] * kept_bands, grid)[..., None]


def _kept(size: int, count: int, below: int) -> Tensor:
    """Ones, with `count` spans of zeros, each narrower than `below`."""
    ones = torch.ones(1, size, 1)
    return (mask_along_axis(ones, None, (0, below), 1, count)[0] if count and below > 1 else ones).flatten()


def _beside(mask: Tensor, x: Tensor) -> Tensor:
    return mask.to(x.device, x.dtype, non_blocking=True)
