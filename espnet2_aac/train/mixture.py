"""Training sets that are drawn in given proportions, whatever their sizes."""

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
