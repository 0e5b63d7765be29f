"""Where each augmentation acts: on the wave, on the spectrogram or on the encoder's tokens.

SpecAugment through ESPnet's implementation. Its masks are drawn on the CPU, so that a GPU is never waited for.

An augmentation that leaves out steps of the encoder's output, such as some of a clip's keywords.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from espnet2.layers.mask_along_axis import mask_along_axis
from espnet2.layers.time_warp import time_warp
from torch import Tensor

from espnet2_aac.config.training import SpecAugConf, TrainConfig
from espnet2_aac.config.validation import build
from espnet2_aac.encoders.base import pad, unpad
from espnet2_aac.errors import AacError
from espnet2_aac.train import AUGMENTATIONS

PLACES = ("wave", "spectrogram", "tokens")


@dataclass(frozen=True)
class Augmenter:
    """Each sees one clip at a time, so that padding plays no part."""

    functions: dict[str, list[Callable[..., Tensor]]]  # by place

    def waves(self, batch: Tensor, lengths: Tensor, sample_rate: int) -> tuple[Tensor, Tensor]:
        if not self.functions["wave"]:
            return batch, lengths
        return pad([self._apply("wave", wave, sample_rate) for wave in unpad(batch, lengths)])

    def spectrogram(self, spectrogram: Tensor) -> Tensor:
        return self._apply("spectrogram", spectrogram)

    def tokens(self, batch: Tensor, lengths: Tensor, bands: int) -> tuple[Tensor, Tensor]:
        if not self.functions["tokens"]:
            return batch, lengths
        grids = (clip.unflatten(0, (-1, bands)) for clip in unpad(batch, lengths))
        return pad([self._apply("tokens", grid).flatten(0, 1) for grid in grids])

    def _apply(self, place: str, x: Tensor, *arguments: int) -> Tensor:
        return reduce(lambda x, function: function(x, *arguments), self.functions[place], x)


def build_augmenter(config: TrainConfig, has_waves: bool, has_spectrograms: bool) -> Augmenter:
    """An augmentation acts at the first place that the run has, and for which it has a method."""
    offered = list(itertools.compress(PLACES, (has_waves, has_spectrograms, True)))
    functions: dict[str, list[Callable[..., Tensor]]] = {place: [] for place in PLACES}
    for name, conf in config.augmentation_confs.items():
        augmentation = AUGMENTATIONS.build(name, conf)
        own = [place for place in PLACES if hasattr(augmentation, place)]
        if not own:
            raise AacError(f"the augmentation {name!r} needs one of the methods {', '.join(PLACES)}")
        if (place := next((place for place in own if place in offered), None)) is None:
            way_out = "give --feats_type raw" if "wave" not in offered else "its encoder has no parameter 'augment'"
            if config.extracted:
                way_out = "feats_type: extracted reads no audio"
            raise AacError(f"the augmentation {name!r} acts on the {own[0]}, which this run does not see: {way_out}")
        functions[place].append(getattr(augmentation, place))
    return Augmenter(functions)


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


class TokenDropout:
    def __init__(self, share: float = 0.2, min_steps: int = 1) -> None:
        """Each step goes with the probability `share`, but `min_steps` stay, as the downsampler's kernel needs."""
        if not 0 <= share < 1 or min_steps < 1:
            raise AacError("augmentations_conf of token_dropout: share must be from 0 to below 1, min_steps above 0")
        self._share, self._min_steps = share, min_steps

    def tokens(self, grid: Tensor) -> Tensor:
        """(steps, bands, D) to as many steps or fewer, in their order."""
        luck = torch.rand(len(grid))
        luck[luck.topk(min(self._min_steps, len(grid))).indices] = 1
        return grid[luck >= self._share]
