"""Which clips go into which batch. ESPnet's samplers fix that for a whole run, and so the negatives too."""

import math
from dataclasses import dataclass

import numpy as np

from espnet2_aac.errors import AacError
from espnet2_aac.train.mixture import Mixture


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
