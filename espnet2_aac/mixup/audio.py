"""Mixes two waveforms, as WavLM does."""

import numpy as np

from espnet2_aac.audio.clips import Wave

MAX_RATIO_DB = 5.0


def mix_waves(first: Wave, second: Wave, rng: np.random.Generator) -> Wave:
    """Add the shorter wave into the longer at a random offset, with their mean powers within ±5 dB.

    A silent wave leaves the other as it is. A sum that would clip is scaled down as a whole.
    """
    longer, shorter = sorted((first, second), key=len, reverse=True)
    ratio = 10 ** (rng.uniform(-MAX_RATIO_DB, MAX_RATIO_DB) / 10)
    offset = rng.integers(len(longer) - len(shorter) + 1)
    longer_power, shorter_power = (np.mean(np.square(wave, dtype=np.float64)) for wave in (longer, shorter))
    gain = np.sqrt(ratio * longer_power / shorter_power) if longer_power and shorter_power else 1.0
    mixed = longer.astype(np.float64)
    mixed[offset : offset + len(shorter)] += np.float64(gain) * shorter
    return (mixed / max(1.0, np.abs(mixed).max())).astype(np.float32)
