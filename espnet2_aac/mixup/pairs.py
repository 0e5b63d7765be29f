"""Draws pairs of clips to mix, joins their captions by a rule where there is no LLM, and mixes their audio."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from espnet2_aac.audio.downmix import Wave
from espnet2_aac.cache.keys import digest
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.data.datadir import Clip
from espnet2_aac.errors import AacError
from espnet2_aac.mixup.directory import Mixup

MAX_RATIO_DB = 5.0

_CONJUNCTIONS = ("while", "and", "as")


@dataclass(frozen=True)
class Pair:
    """Two clips to mix, by id, with one caption of each."""

    clips: tuple[str, str]
    captions: tuple[str, str]

    @property
    def id(self) -> str:
        """The mix-up's id, which is the same whichever clip comes first."""
        return f"mix-{digest(sorted(zip(self.clips, self.captions, strict=True)))}"


class Pairs:
    """Yields every possible pair once, in a random order that depends only on the clips and the seed."""

    def __init__(self, clips: Sequence[Clip], seed: int) -> None:
        self._captions = sorted({(clip.id, caption) for clip in clips for caption in clip.captions})
        self._seed = seed
        per_clip = Counter(clip for clip, _ in self._captions).values()
        self.total = (len(self._captions) ** 2 - sum(count**2 for count in per_clip)) // 2

    def require(self, count: int, where: object) -> None:
        """Refuse a count of mix-ups that these captions cannot give. The error names `where`."""
        if not 0 < count <= self.total:
            raise AacError(
                f"{where}: {count:,} mix-ups are asked for, but its captions allow from 1 to {self.total:,} pairs"
            )

    def __iter__(self) -> Iterator[Pair]:
        """Draw pairs of captions of two different clips at random, until each pair has come once."""
        rng, size = random.Random(self._seed), len(self._captions)
        seen: set[int] = set()
        while len(seen) < self.total:
            # Python promises the same numbers in every version only for random().
            i, j = int(rng.random() * size), int(rng.random() * size)
            (clip, caption), (other_clip, other_caption) = self._captions[i], self._captions[j]
            if clip != other_clip and (key := min(i, j) * size + max(i, j)) not in seen:
                seen.add(key)
                yield Pair((clip, other_clip), (caption, other_caption))


def join_by_rule(pairs: Pairs, count: int) -> list[Mixup]:
    """Make `count` mix-ups by joining each pair's captions with "while", "and" or "as", in turn."""
    return [
        Mixup(pair.id, f" {conjunction} ".join(map(normalize_caption, pair.captions)), pair.clips)
        for pair, conjunction in zip(itertools.islice(pairs, count), itertools.cycle(_CONJUNCTIONS))
    ]


def mix_waves(first: Wave, second: Wave, rng: np.random.Generator) -> Wave:
    """Add the shorter wave into the longer at a random offset, with their mean powers within ±5 dB.

    WavLM mixes in this way. A silent wave leaves the other as it is. A sum that would clip is scaled down as a whole.
    """
    longer, shorter = sorted((first, second), key=len, reverse=True)
    ratio = 10 ** (rng.uniform(-MAX_RATIO_DB, MAX_RATIO_DB) / 10)
    offset = rng.integers(len(longer) - len(shorter) + 1)
    longer_power, shorter_power = (np.mean(np.square(wave, dtype=np.float64)) for wave in (longer, shorter))
    gain = np.sqrt(ratio * longer_power / shorter_power) if longer_power and shorter_power else 1.0
    mixed = longer.astype(np.float64)
    mixed[offset : offset + len(shorter)] += np.float64(gain) * shorter
    return (mixed / max(1.0, np.abs(mixed).max())).astype(np.float32)
