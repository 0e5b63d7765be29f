"""Hybrid reranking: a weighted sum of the scorers' values, and then the fluency filter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from espnet2_aac.decode.hypothesis import Hypothesis

type IsFluent = Callable[[Sequence[str]], Sequence[bool]]


def with_scores(
    lists: Sequence[Sequence[Hypothesis]], scores: Mapping[str, Sequence[Sequence[float]]]
) -> list[list[Hypothesis]]:
    """`scores` holds, by scorer, the values of each list's candidates."""
    return [
        [h.scored({name: values[clip][rank] for name, values in scores.items()}) for rank, h in enumerate(hypotheses)]
        for clip, hypotheses in enumerate(lists)
    ]


def weighted_score(hypothesis: Hypothesis, weights: Mapping[str, float]) -> float:
    return sum(weight * hypothesis.scores[name] for name, weight in weights.items() if weight)


def rerank(
    lists: Sequence[Sequence[Hypothesis]], weights: Mapping[str, float], is_fluent: IsFluent | None
) -> list[list[Hypothesis]]:
    """Each list by falling score, ties going to the likelier caption, with the best fluent one moved first.

    Fluency is checked only until that one is found. Where none is fluent, the best stays first, marked.
    """
    ranked = [
        sorted((replace(h, score=weighted_score(h, weights)) for h in nbest), key=lambda h: (-h.score, -h.log_prob))
        for nbest in lists
    ]
    waiting, depth = ranked, 0
    while is_fluent is not None and waiting:
        for nbest, fluent in zip(waiting, is_fluent([nbest[depth].text for nbest in waiting]), strict=True):
            nbest[depth] = replace(nbest[depth], fluent=fluent)
            if fluent:
                nbest.insert(0, nbest.pop(depth))
        depth += 1
        waiting = [nbest for nbest in waiting if not nbest[0].fluent and depth < len(nbest)]
    return ranked
