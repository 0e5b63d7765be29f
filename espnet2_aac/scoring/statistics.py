"""Bootstrap confidence intervals over clips, and the paired test between two systems."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000
_ROUNDING = 1e-6  # FENSE is computed in float32, and a caption's score moves with its batch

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
    low, high = metric.value + np.percentile(deviations([metric], clips), [2.5, 97.5])
    return float(low), float(high)


def difference(system: Metric, baseline: Metric, clips: int) -> Difference:
    """Both are scored on the same resamples. The p-value is two-sided: how often chance moves it this far."""
    ours, theirs = deviations([system, baseline], clips)
    tested = tested_difference([system], [baseline], clips)
    as_far = int((np.abs(ours - theirs) >= abs(tested) - 1e-12).sum())
    below, above = np.percentile(ours - theirs, [2.5, 97.5])
    return conclude(system.value - baseline.value, tested, (below, above), (as_far + 1) / (RESAMPLES + 1), clips)


def tested_difference(system: Sequence[Metric], baseline: Sequence[Metric], clips: int) -> float:
    """The part of a difference that resampling can move, and so the only part that it can test.

    A reported score may hold more: BLEU's smoothing, METEOR's pooled counts, or rounding.
    """
    ours, theirs = (np.mean([_on_all(metric, clips) for metric in side]) for side in (system, baseline))
    return float(ours - theirs) if abs(ours - theirs) > _ROUNDING else 0.0


def conclude(observed: float, tested: float, margins: tuple[float, float], p_value: float, clips: int) -> Difference:
    """The interval reaches around both the observed and the tested difference.

    Resamples of very few clips hardly vary, so the p-value is at least the chance that all clips favour one side.
    """
    low, high = min(observed, tested) + margins[0], max(observed, tested) + margins[1]
    return Difference(float(observed), float(low), float(high), max(p_value, 2.0 ** (1 - clips)))


def deviations(metrics: Sequence[Metric], clips: int) -> np.ndarray:
    """How far each resample moves each score: (metrics, resamples). Every call draws the same resamples."""
    scores = np.concatenate([[metric.statistic(draws) for metric in metrics] for draws in _draws(clips)], axis=1)
    centres = [row.mean() if m.shrinks else _on_all(m, clips) for m, row in zip(metrics, scores, strict=True)]
    return scores - np.array(centres)[:, None]


def _on_all(metric: Metric, clips: int) -> float:
    return float(metric.statistic(np.ones((1, clips)))[0])


def _draws(clips: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLES // 100):
        counts = [np.bincount(rng.integers(clips, size=clips), minlength=clips) for _ in range(100)]
        yield np.array(counts, dtype=float)
