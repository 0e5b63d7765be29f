"""Choosing the reranking weights on stored n-best lists, and the lists' oracle score."""

import itertools
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from aac_metrics.functional import cider_d

from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.decode.rerank import IsFluent, rerank
from espnet2_aac.errors import AacError
from espnet2_aac.progress import progress
from espnet2_aac.settings.inference import RerankWeights
from espnet2_aac.text import normalize_caption

_STEPS = 10  # the weights are tenths that add up to 1


@dataclass(frozen=True)
class Tuning:
    """The scores are CIDEr-D on the validation set."""

    weights: RerankWeights
    score: float
    untuned_score: float
    oracle_score: float


def candidate_scores(
    lists: Sequence[Sequence[Hypothesis]], references: Sequence[Sequence[str]]
) -> list[dict[str, float]]:
    """Each candidate's CIDEr-D. Its n-gram weights come from the references, so ranks can be scored apart."""
    if len(lists) < 2:
        raise AacError("CIDEr-D weighs n-grams over a set, so it needs at least 2 clips")
    normalized = [[normalize_caption(text) for text in texts] for texts in references]
    scores: list[dict[str, float]] = [{} for _ in lists]
    for rank in progress(range(max(map(len, lists))), "candidates"):
        texts = [nbest[min(rank, len(nbest) - 1)].text for nbest in lists]
        for known, text, score in zip(scores, texts, cider_d(texts, normalized)[1]["cider_d"].tolist(), strict=True):
            known[text] = score
    return scores


def oracle_score(scores: Sequence[dict[str, float]]) -> float:
    """What a reranker that always picked the best candidate would get."""
    return float(np.mean([max(known.values()) for known in scores]))


def tune_weights(
    lists: Sequence[Sequence[Hypothesis]],
    scores: Sequence[dict[str, float]],
    start: RerankWeights,
    is_fluent: IsFluent | None,
) -> Tuning:
    """The best mix of the scores whose weight in `start` is above 0. Ties go to the mix nearest to `start`."""

    def result(weights: RerankWeights) -> float:
        winners = (nbest[0].text for nbest in rerank(lists, weights, is_fluent))
        return float(np.mean([known[text] for known, text in zip(scores, winners, strict=True)]))

    ranges = [range(_STEPS + 1 if weight else 1) for weight in astuple(start)]
    grid = [np.array(steps) / _STEPS for steps in itertools.product(*ranges) if sum(steps) == _STEPS]
    origin = np.array(astuple(start)) / sum(astuple(start))
    grid.sort(key=lambda point: np.abs(point - origin).sum())
    results = {
        weights: result(weights) for point in progress(grid, "weights") for weights in [RerankWeights(*point.tolist())]
    }
    best = max(results, key=results.__getitem__)
    return Tuning(best, results[best], result(start), oracle_score(scores))
