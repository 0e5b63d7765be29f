"""Bootstrap confidence intervals over clips, and the paired test between two systems."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000

type Statistic = Callable[[np.ndarray], np.ndarray]  # how often each clip is drawn (R, N), to scores (R,)


@dataclass(frozen=True)
class Metric:
    value: float
    per_clip: Sequence[float] | None
    statistic: Statistic
    shrinks: bool = False  # on a resample, which misses a third of the clips


@dataclass(frozen=True)
class Difference:
    value: float
    low: float
    high: float
    p_value: float


def mean_metric(per_clip: ArrayLike) -> Metric:
    scores = np.asarray(per_clip, dtype=float)
    return Metric(float(scores.mean()), scores.tolist(), weighted_mean(scores, np.ones(len(scores))))


def weighted_mean(scores: np.ndarray, weights: np.ndarray) -> Statistic:
    return lambda draws: draws @ (scores * weights) / np.maximum(draws @ weights, 1e-12)


def interval(metric: Metric, clips: int) -> tuple[float, float]:
    """The central 95 % of the resampled scores."""
    low, high = metric.value + np.percentile(_deviations(metric, clips), [2.5, 97.5])
    return float(low), float(high)


def difference(system: Metric, baseline: Metric, clips: int) -> Difference:
    """Both are scored on the same resamples. The p-value is two-sided: how often chance moves it this far."""
    observed = system.value - baseline.value
    deviations = _deviations(system, clips) - _deviations(baseline, clips)
    low, high = observed + np.percentile(deviations, [2.5, 97.5])
    as_far = int((np.abs(deviations) >= abs(observed) - 1e-12).sum())
    return Difference(observed, float(low), float(high), (as_far + 1) / (RESAMPLES + 1))


def _deviations(metric: Metric, clips: int) -> np.ndarray:
    scores = np.concatenate([metric.statistic(draws) for draws in _draws(clips)])
    return scores - (scores.mean() if metric.shrinks else metric.statistic(np.ones((1, clips))))


def _draws(clips: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLES // 100):
        counts = [np.bincount(rng.integers(clips, size=clips), minlength=clips) for _ in range(100)]
        yield np.array(counts, dtype=float)
