"""Which clips go into which batch. ESPnet's samplers fix that for a whole run, and so the negatives too.

Training sets that are drawn in given proportions, whatever their sizes.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from espnet2_aac.errors import AacError, closest

MIXUPS = "mixups"  # their name in set_weights, since that of their folder follows from their settings


def check_set_weights(weights: Mapping[str, float], sets: Collection[str]) -> None:
    for name in weights:
        if name not in sets:
            raise AacError(
                f"set_weights: {name!r} is not trained on{closest(name, sets)}. These are: {', '.join(sets)}"
            )
    if weights and (missing := [name for name in sets if name not in weights]):
        raise AacError(f"set_weights: {missing[0]!r} has no weight. Give one to each of {', '.join(sets)}")


@dataclass(frozen=True)
class Mixture:
    """Each set is read in shuffled rounds that go on from epoch to epoch, so no clip returns before all have come."""

    sizes: Sequence[int]  # of the sets, whose clips are numbered one set after the other
    weights: Sequence[float]

    def draw(self, clips: int, seed: int, epoch: int) -> np.ndarray:
        """An epoch's clips, shuffled."""
        shares = np.cumsum([0, *self.weights]) / sum(self.weights)
        counts = np.diff(np.round(clips * shares).astype(int)).tolist()
        if not all(counts):
            raise AacError(f"set_weights: a set gets none of an epoch's {clips} clips. Raise its weight or epoch_clips")
        drawn = []
        for index, (size, count) in enumerate(zip(self.sizes, counts, strict=True)):
            first, offset = divmod((epoch - 1) * count, size)
            rounds = range(first, first + (offset + count - 1) // size + 1)
            order = np.concatenate([np.random.default_rng([seed, n, index, 2]).permutation(size) for n in rounds])
            drawn.append(sum(self.sizes[:index]) + order[offset : offset + count])
        return np.random.default_rng([seed, epoch]).permutation(np.concatenate(drawn))


@dataclass(frozen=True)
class EpochPlan:
    """An epoch is a whole number of updates, each of `batch_size × accum_grad` clips or a few less,
    however many devices share them. No batch has a single clip, which BatchNorm and InfoNCE cannot use."""

    clips: int  # visited in an epoch
    batch_size: int
    accum_grad: int
    devices: int
    mixture: Mixture | None = None  # None: every clip is drawn equally often

    @property
    def accumulation(self) -> int:
        """Batches per device and update."""
        return math.ceil(self.accum_grad / self.devices)

    @property
    def updates(self) -> int:
        batches = self.accumulation * self.devices
        updates = math.ceil(self.clips / (self.batch_size * self.accum_grad))
        if self.clips < 2 * batches or self.batch_size * self.accum_grad < 2 * batches:
            raise AacError(
                f"an update's {min(self.clips, self.batch_size * self.accum_grad)} clips are too few for its "
                f"{batches} batches of at least 2. Lower accum_grad or --ngpu, or add clips"
            )
        return min(updates, self.clips // (2 * batches))

    def batches(self, available: int, seed: int, epoch: int, rank: int) -> list[np.ndarray]:
        """One device's batches, as indices below `available`. An update has the same clips for any devices."""
        updates = np.array_split(self._order(available, seed, epoch), self.updates)
        per_update = self.accumulation * self.devices
        return [batch for update in updates for batch in np.array_split(update, per_update)[rank :: self.devices]]

    def _order(self, available: int, seed: int, epoch: int) -> np.ndarray:
        if self.mixture:
            return self.mixture.draw(self.clips, seed, epoch)
        rng = np.random.default_rng([seed, epoch])
        return np.concatenate([rng.permutation(available) for _ in range(math.ceil(self.clips / available))])[
            : self.clips
        ]


def validation_batches(clips: int, batch_size: int, devices: int, rank: int) -> list[np.ndarray]:
    """Equally many on every device, since ESPnet stops all of them when one runs out."""
    rounds = min(math.ceil(clips / (batch_size * devices)), clips // devices)
    if rounds == 0:
        raise AacError(f"{clips} validation clips are too few for {devices} devices")
    return np.array_split(np.arange(clips), rounds * devices)[rank::devices]
