"""The difference between two systems' means over seeds, with an interval that covers both clips and seeds."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

from espnet2_aac.scoring.statistics import Difference, Metric, conclude, deviations, difference, tested_difference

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
