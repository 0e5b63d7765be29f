"""Turns blocks of decoded samples into one mono waveform with a full scale of 1."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espnet2_aac.errors import AacError

type Wave = NDArray[np.float32]

# The mono downmix of ITU-R BS.775, by FFmpeg's names of loudspeakers. The others are surround channels.
_SPEAKER_WEIGHTS = {"FC": 1.0, "FL": 0.707, "FR": 0.707, "FLC": 0.707, "FRC": 0.707, "LFE": 0.0, "LFE2": 0.0}
_SURROUND_WEIGHT = 0.5
_CANCELLED = 0.1  # of the power that a mix of unrelated channels has; in stereo, a correlation under −0.9
_MAX_FLOAT_PEAK = 4  # filters and decoders overshoot 1 a little
_ZERO = np.float32(0)  # adding it turns −0.0 into 0.0, as a mean does, and digests tell them apart


@dataclass(frozen=True)
class Block:
    """Consecutive samples of all channels."""

    samples: NDArray[np.float32]  # (frames, channels)
    speakers: tuple[str, ...]  # FFmpeg's name of each channel, such as "FC", or "" where there is none
    is_gap: bool = False  # zeros that stand for a time at which the file has no audio


class Downmix:
    """Mixes the blocks of one recording down to mono, or takes one `channel` of them.

    Mono and stereo give the mean of their channels. Further channels are weighted by their loudspeakers, and those
    that carry little sound do not lower the level of the rest.

    The right mix depends on the whole recording. So pass every block to `measure`, and then call `finish`.
    """

    def __init__(self, name: str, channel: int | None = None) -> None:
        self._name, self._channel = name, channel
        self.remarks: list[str] = []
        # By layout, which can change within a broadcast: each channel's energy, and last that of the mix.
        self._energies: dict[tuple[str, ...], Any] = defaultdict(float)
        self._weights: dict[tuple[str, ...], NDArray[np.float32]] = {}
        self._peak, self._are_whole_numbers, self._full_scale = 0.0, True, 1

    @np.errstate(all="ignore")  # samples that are not finite get their own message
    def __call__(self, block: Block) -> Wave:
        """Mix a block's channels down to mono samples (frames,)."""
        samples, channels = block.samples, len(block.speakers)
        if self._channel is not None and self._channel >= channels:
            raise AacError(f"{self._name}: has no channel {self._channel}; it has {channels}, counted from 0")
        if self._channel is not None or channels == 1:
            wave = samples[:, self._channel or 0]
        elif channels == 2 and block.speakers not in self._weights:
            wave = (samples[:, 0] + samples[:, 1]) / np.float32(2)  # numpy's mean to the bit, and ten times as fast
        else:
            wave = (samples * self._weights.get(block.speakers, _speaker_weights(block.speakers))).sum(axis=1)
        return wave / np.float32(self._full_scale) + _ZERO

    @np.errstate(all="ignore")
    def measure(self, block: Block) -> Wave:
        """Note the levels of a block, and return its mix, which is right unless `finish` then changes the mix."""
        wave, samples = self(block), block.samples
        self._peak = max(self._peak, float(np.abs(samples).max(initial=0)))
        self._are_whole_numbers = self._are_whole_numbers and bool((samples == np.rint(samples)).all())
        if self._channel is None and len(block.speakers) > 1:
            self._energies[block.speakers] += np.array([np.square(row).sum() for row in (*samples.T, wave)], float)
        return wave

    def finish(self) -> bool:
        """Choose the scale and the channels' weights from what was measured.

        Returns:
            Whether the mix has changed, so that the blocks must be mixed again.

        Raises:
            AacError: if the samples are far above 1, and their scale is not certain.
        """
        if (1 if self._are_whole_numbers else _MAX_FLOAT_PEAK) < self._peak < math.inf:
            if not (self._are_whole_numbers and is_16_bit_peak(self._peak)):
                raise AacError(
                    f"{self._name}: the samples reach {self._peak:g}, but floats have a full scale of 1. "
                    "Divide them by their full scale, which is 32768 for 16-bit values, or normalise them"
                )
            self._full_scale = 2**15
        for speakers, energies in self._energies.items():
            if np.isfinite(energies).all() and energies.any():
                self._choose_weights(speakers, energies[:-1], energies[-1])
        return bool(self._weights) or self._full_scale != 1

    def _choose_weights(self, speakers: tuple[str, ...], energies: NDArray[np.float64], mix_energy: float) -> None:
        """Set the weights of one layout's channels, unless it is stereo that the mean mixes well."""
        weights, levels = _speaker_weights(speakers), np.sqrt(energies)
        mixed_levels = levels * (weights > 0)
        cancels = mix_energy < _CANCELLED * (weights**2 @ energies)
        if cancels or mixed_levels.max() < levels.max() / 1000:  # the latter: only the subwoofer has sound
            channel = int(np.argmax(energies >= energies.max() / 2))  # the first that is about as loud as any
            self._weights[speakers] = np.eye(len(speakers), dtype=np.float32)[channel]
            if cancels:
                cause = "its channels are in opposite phase and would cancel"
                self.remarks.append(f"{self._name}: {cause}, so only channel {channel} is used.")
        elif len(speakers) > 2:  # one sound keeps its level, whether it is in one channel or in all
            self._weights[speakers] = (weights * mixed_levels.max() / (weights @ levels)).astype(np.float32)


def is_16_bit_peak(peak: float) -> bool:
    """Tell whether whole numbers with this largest magnitude are 16-bit samples: they need more than 8 bits."""
    return 2**8 <= peak <= 2**15


def _speaker_weights(speakers: tuple[str, ...]) -> NDArray[np.float32]:
    """Return each channel's share of the mono mix. The shares add up to 1, and are equal for unnamed channels."""
    weights = np.array([_SPEAKER_WEIGHTS.get(name, _SURROUND_WEIGHT) for name in speakers], np.float32)
    return weights / weights.sum()
