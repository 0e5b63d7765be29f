"""A third reranking score, not in the paper: how well a candidate agrees with the other samples."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

_ORDERS = (1, 2, 3, 4)


def consensus_scores(texts: Sequence[str], counts: Sequence[int]) -> list[float]:
    """The mean cosine of each text's n-gram counts with those of every other sample, from 0 to 1.

    A text that was sampled three times meets itself twice.
    """
    others = sum(counts) - 1
    scores = [0.0] * len(texts)
    for order in _ORDERS if others else ():
        vectors = [_unit_vector(text.split(), order) for text in texts]
        total: dict[tuple[str, ...], float] = defaultdict(float)
        for vector, count in zip(vectors, counts, strict=True):
            for ngram, value in vector.items():
                total[ngram] += count * value
        for index, vector in enumerate(vectors):
            agreement = sum(value * (total[ngram] - value) for ngram, value in vector.items())
            scores[index] += agreement / others / len(_ORDERS)
    return scores


def _unit_vector(words: list[str], order: int) -> dict[tuple[str, ...], float]:
    counts = Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))
    norm = math.hypot(*counts.values())
    return {ngram: count / norm for ngram, count in counts.items()}
