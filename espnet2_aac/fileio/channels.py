"""Several channels to one: their mean, unless they cancel in it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from espnet2_aac.errors import AacError

type Wave = NDArray[np.float32]

_ZERO = np.float32(0)  # adding it turns −0.0 into 0.0, as a mean does, and digests tell them apart
_CANCELLED = 0.1  # of the power that the mean of unrelated channels has; in stereo, a correlation under −0.9


class Downmix:
    """Mixes blocks of (frames, channels), or takes one `channel` of them, and notes what the mix loses."""

    def __init__(self, name: str, channel: int | None = None) -> None:
        self._name, self._channel = name, channel
        self._powers, self._mixed_power = np.zeros(0), 0.0

    def __call__(self, block: NDArray[np.float32]) -> Wave:
        channels = block.shape[1]
        if self._channel is not None and self._channel >= channels:
            raise AacError(f"{self._name}: has no channel {self._channel}; it has {channels}, counted from 0")
        with np.errstate(all="ignore"):  # samples that are not finite get their own message
            if self._channel is not None or channels == 1:
                return block[:, self._channel or 0] + _ZERO
            # For two channels this is numpy's mean to the bit, and ten times as fast.
            wave: Any = (block[:, 0] + block[:, 1] + _ZERO) / np.float32(2) if channels == 2 else block.mean(axis=1)
            if channels > len(self._powers):
                self._powers = np.pad(self._powers, (0, channels - len(self._powers)))
            self._powers[:channels] += [np.square(column).sum() for column in block.T]
            self._mixed_power += float(np.square(wave).sum())
        return wave

    def better_channel(self) -> int | None:
        """If the channels so far are in opposite phase: the first that is about as loud as any."""
        if not len(self._powers) or not self._mixed_power < _CANCELLED * self._powers.mean() / len(self._powers):
            return None
        return int(np.argmax(self._powers >= self._powers.max() / 2))


def phase_remark(name: str, channel: int) -> str:
    return f"{name}: its channels are in opposite phase and would cancel, so only channel {channel} is used."
