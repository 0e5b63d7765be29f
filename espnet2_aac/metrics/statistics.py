"""Bootstrap confidence intervals over clips, and the paired test between two systems.

The difference between two systems' means over seeds, with an interval that covers both clips and seeds.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from espnet2_aac.cache.keys import digest
from espnet2_aac.data.captions import normalize_caption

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


_LEAST_P = 1e-9


def average(metrics: Sequence[Metric]) -> Metric:
    def statistic(draws: np.ndarray) -> np.ndarray:
        return np.mean([metric.statistic(draws) for metric in metrics], axis=0)

    return Metric(float(np.mean([metric.value for metric in metrics])), None, statistic, metrics[0].shrinks)


def difference_over_seeds(
    system: Sequence[Metric], baseline: Sequence[Metric], clips: int, paired: bool, members: int = 1
) -> Difference:
    """Each side has a score for each seed. If `paired`, the same place on both sides is the same trained model.

    A side with one seed is taken to vary as the other does, or less if it is an ensemble of `members`.

    The clips' variance comes from the bootstrap, and the seeds' from their scores. Each is widened by its own
    t quantile (Banerjee's interval). Satterthwaite's single quantile is narrower, but with two or three seeds it
    covers only 89 to 93 % where seeds matter most.
    """
    from scipy.optimize import brentq
    from scipy.special import stdtrit

    if len(system) == len(baseline) == 1:
        return difference(system[0], baseline[0], clips)
    values = np.split(np.array([metric.value for metric in (*system, *baseline)]), [len(system)])
    moves = np.split(deviations([*system, *baseline], clips), [len(system)])  # each (seeds, resamples)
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
        for_clips, for_seeds = stdtrit([max(clips - 1, 1), freedom], p_value / 2) ** 2
        return float(np.sqrt(for_clips * of_clips + max(0, for_seeds * of_seeds.sum() - for_clips * in_both)))

    tested = tested_difference(system, baseline, clips)
    if not tested or margin(_LEAST_P) <= abs(tested):
        p_value = _LEAST_P if tested else 1.0
    else:
        p_value = brentq(lambda p: margin(p) - abs(tested), _LEAST_P, 1)
    return conclude(values[0].mean() - values[1].mean(), tested, (-margin(0.05), margin(0.05)), p_value, clips)


def digests(names: Sequence[str], captions: Iterable[str], references: Iterable[Iterable[str]]) -> dict[str, str]:
    """They depend on no order, letter case or punctuation, as the scores do not."""

    def of(texts: Iterable[Iterable[str]]) -> str:
        return digest({name: sorted(map(normalize_caption, own)) for name, own in zip(names, texts, strict=True)})

    return {"captions": of([caption] for caption in captions), "references": of(references)}
