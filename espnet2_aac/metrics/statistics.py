"""Gives scores their 95 % confidence intervals, and tests the difference between two systems.

Both resample the clips (the bootstrap). For systems that were run with several seeds, they cover the seeds too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000
_LEAST_P = 1e-9
_ROUNDING = 1e-6  # FENSE is computed in float32, and a caption's score moves with its batch

type Resampler = Callable[[np.ndarray], np.ndarray]  # maps how often each clip is drawn (R, N) to scores (R,)


@dataclass(frozen=True)
class Score:
    """One metric's result for one system on one set.

    Attributes:
        value: The score of the whole set, as a fraction.
        per_clip: Each clip's score, if the metric has one.
        resample: Computes the score on resamples of the clips.
        shrinks: Whether resamples score lower by nature, since each misses a third of the clips. A vocabulary does.
    """

    value: float
    per_clip: Sequence[float] | None
    resample: Resampler
    shrinks: bool = False


@dataclass(frozen=True)
class Difference:
    """A system's score minus a baseline's, with the ends of its 95 % interval and a two-sided p-value."""

    value: float
    low: float
    high: float
    p_value: float


def mean_score(per_clip: ArrayLike) -> Score:
    """Return the score of a set as the mean of its clips' scores."""
    scores = np.asarray(per_clip, dtype=float)
    return Score(float(scores.mean()), scores.tolist(), weighted_mean(scores, np.ones(len(scores))))


def weighted_mean(scores: np.ndarray, weights: np.ndarray) -> Resampler:
    """Return a function that computes the weighted mean of the clips' scores on each resample."""
    return lambda draws: draws @ (scores * weights) / np.maximum(draws @ weights, 1e-12)


def average(scores: Sequence[Score]) -> Score:
    """Return the mean of several runs' scores on the same clips."""

    def resample(draws: np.ndarray) -> np.ndarray:
        """Return the runs' mean score on each resample of the clips."""
        return np.mean([score.resample(draws) for score in scores], axis=0)

    return Score(float(np.mean([score.value for score in scores])), None, resample, scores[0].shrinks)


def interval(score: Score, clips: int) -> tuple[float, float]:
    """Return the 95 % confidence interval of a score on a set of `clips` clips."""
    low, high = score.value + np.percentile(_deviations([score], clips), [2.5, 97.5])
    return float(low), float(high)


def difference(system: Score, baseline: Score, clips: int) -> Difference:
    """Test the difference between two systems by the paired bootstrap, which scores both on the same resamples."""
    moves = np.subtract(*_deviations([system, baseline], clips))
    tested = _testable_difference([system], [baseline], clips)
    as_far = int((np.abs(moves) >= abs(tested) - 1e-12).sum())
    below, above = np.percentile(moves, [2.5, 97.5])
    return _conclude(system.value - baseline.value, tested, (below, above), (as_far + 1) / (RESAMPLES + 1), clips)


def difference_over_seeds(
    system: Sequence[Score], baseline: Sequence[Score], clips: int, paired: bool, members: int = 1
) -> Difference:
    """Test the difference between two systems' means over seeds, with an interval that covers clips and seeds.

    The clips' variance comes from the bootstrap, and the seeds' from their scores. Each is widened by its own
    t quantile (Banerjee's interval). Satterthwaite's single quantile is narrower, but with two or three seeds it
    covers only 89 to 93 % where seeds matter most.

    Args:
        system: The system's score with each seed.
        baseline: The baseline's score with each seed.
        clips: The number of clips in the set.
        paired: Whether the same place on both sides holds the same trained model.
        members: The number of models in a side that has one seed. That side is taken to vary as the other does,
            divided by this number.
    """
    from scipy.optimize import brentq
    from scipy.special import stdtrit

    if len(system) == len(baseline) == 1:
        return difference(system[0], baseline[0], clips)
    values = np.split(np.array([score.value for score in (*system, *baseline)]), [len(system)])
    moves = np.split(_deviations([*system, *baseline], clips), [len(system)])  # each (seeds, resamples)
    of_clips = (moves[0].mean(axis=0) - moves[1].mean(axis=0)).var()

    samples = [(values[0] - values[1], moves[0] - moves[1])] if paired else list(zip(values, moves, strict=True))
    lone = sum(1 / members for scores, _ in samples if len(scores) == 1)
    samples = [sample for sample in samples if len(sample[0]) > 1]
    seeds = np.array([len(scores) for scores, _ in samples])
    of_seeds = np.array([scores.var(ddof=1) for scores, _ in samples]) * (1 / seeds + lone)
    # Seeds also disagree from clip to clip. That part is in both variances, and counts once.
    in_both = np.array([moved.var(axis=0, ddof=1).mean() for _, moved in samples]) @ (1 / seeds + lone)
    freedom = of_seeds.sum() ** 2 / (of_seeds**2 / (seeds - 1)).sum() if of_seeds.any() else 1  # Welch's

    def margin(p_value: float) -> float:
        """Return half the width of the interval whose confidence is 1 - `p_value`."""
        for_clips, for_seeds = stdtrit([max(clips - 1, 1), freedom], p_value / 2) ** 2
        return float(np.sqrt(for_clips * of_clips + max(0, for_seeds * of_seeds.sum() - for_clips * in_both)))

    tested = _testable_difference(system, baseline, clips)
    if not tested or margin(_LEAST_P) <= abs(tested):
        p_value = _LEAST_P if tested else 1.0
    else:
        p_value = brentq(lambda p: margin(p) - abs(tested), _LEAST_P, 1)
    return _conclude(values[0].mean() - values[1].mean(), tested, (-margin(0.05), margin(0.05)), p_value, clips)


def _testable_difference(system: Sequence[Score], baseline: Sequence[Score], clips: int) -> float:
    """Return the part of a difference that resampling can move, which is the only part that it can test.

    A reported score may hold more: BLEU's smoothing, METEOR's pooled counts, or rounding.
    """
    first, second = (np.mean([_on_all_clips(score, clips) for score in side]) for side in (system, baseline))
    return float(first - second) if abs(first - second) > _ROUNDING else 0.0


def _conclude(observed: float, tested: float, margins: tuple[float, float], p_value: float, clips: int) -> Difference:
    """Build a `Difference` whose interval reaches around both the observed and the tested difference.

    Resamples of very few clips hardly vary, so the p-value is at least the chance that all clips favour one side.
    """
    low, high = min(observed, tested) + margins[0], max(observed, tested) + margins[1]
    return Difference(float(observed), float(low), float(high), max(p_value, 2.0 ** (1 - clips)))


def _deviations(scores: Sequence[Score], clips: int) -> np.ndarray:
    """Return how far each resample moves each score, as (scores, resamples). Every call draws the same resamples."""
    rows = np.concatenate([[score.resample(draws) for score in scores] for draws in _draws(clips)], axis=1)
    centres = [row.mean() if s.shrinks else _on_all_clips(s, clips) for s, row in zip(scores, rows, strict=True)]
    return rows - np.array(centres)[:, None]


def _on_all_clips(score: Score, clips: int) -> float:
    """Return the score of the resample that draws each clip exactly once."""
    return float(score.resample(np.ones((1, clips)))[0])


def _draws(clips: int) -> Iterator[np.ndarray]:
    """Yield the seeded resamples in batches of (100, clips), as counts of how often each clip is drawn."""
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLES // 100):
        cells = rng.integers(clips, size=(100, clips)) + clips * np.arange(100)[:, None]  # a row for each resample
        yield np.bincount(cells.ravel(), minlength=100 * clips).reshape(100, clips).astype(float)
