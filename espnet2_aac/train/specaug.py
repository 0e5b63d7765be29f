"""SpecAugment through ESPnet's implementation, one clip at a time so that padding does not widen the masks."""

import torch
from espnet2.layers.mask_along_axis import mask_along_axis
from espnet2.layers.time_warp import time_warp
from torch import Tensor

from espnet2_aac.model.layers import length_mask
from espnet2_aac.settings.training import SpecAugConf


def augment_spectrogram(conf: SpecAugConf, spectrogram: Tensor) -> Tensor:
    """The paper's, on a normalised (frames, bins): a time warp, then frequency and time masks of zeros."""
    x = spectrogram[None].clone()
    if conf.time_warp_window:
        x = time_warp(x, conf.time_warp_window, "bicubic")
    x = _mask(x, 2, conf.freq_masks, int(conf.freq_mask_ratio * x.size(2)))
    return _mask(x, 1, conf.time_masks, int(conf.time_mask_ratio * x.size(1)))[0]


def mask_tokens(conf: SpecAugConf, features: Tensor, lengths: Tensor, bands: int) -> Tensor:
    """The stand-in where there is no spectrogram: the same masks on each clip's grid of steps by bands."""
    grids = []
    for steps in (lengths // bands).tolist():
        grid = torch.ones(1, steps + 1, bands + 1)  # ESPnet's masks never reach the last row and column
        grid = _mask(grid, 2, conf.freq_masks, int(conf.freq_mask_ratio * bands) + 1)
        grid = _mask(grid, 1, conf.time_masks, int(conf.time_mask_ratio * steps))
        grids.append(grid[0, :-1, :-1].flatten())
    kept = length_mask(lengths, features.size(1)).to(features.dtype)
    kept[kept > 0] = torch.cat(grids).to(kept)
    return features * kept[..., None]


def _mask(x: Tensor, axis: int, count: int, below: int) -> Tensor:
    """Zero `count` spans, each narrower than `below`."""
    return mask_along_axis(x, None, (0, below), axis, count)[0] if count and below > 1 else x
