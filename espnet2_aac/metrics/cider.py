"""CIDEr-D for many candidates a clip. It equals aac-metrics' value, which weighs the references anew at each call.

Choosing the reranking weights on stored n-best lists, and the lists' oracle score.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.decode.rerank import IsFluent
from espnet2_aac.errors import AacError

_ORDERS, _SIGMA, _SCALE = 4, 6.0, 10.0

type Ngram = tuple[str, ...]


@dataclass(frozen=True)
class _Vector:
    weights: dict[Ngram, float]  # tf-idf
    norms: list[float]  # by order; 1 in place of 0, where every weight is 0
    length: int  # in bigrams, as the original code counts it


class CiderD:
    """The n-gram weights of a set, from each of its clips' references. Captions are normalised and split at spaces.

    With `count_end`, a caption's end is a word, so that a reward does not favour captions that break off.
    """

    def __init__(self, references: Sequence[Sequence[str]], count_end: bool = False) -> None:
        if len(references) < 2:
            raise AacError("CIDEr-D weighs n-grams over a set, so it needs at least 2 clips")
        self._end = ["<end>"] if count_end else []  # no normalised word has brackets
        clips_with = Counter(ngram for texts in references for ngram in {n for t in texts for n in self._ngrams(t)})
        self._unseen = math.log(len(references))
        self._rarity = {ngram: self._unseen - math.log(count) for ngram, count in clips_with.items()}

    def scores(self, candidates: Iterable[str], references: Sequence[str]) -> list[float]:
        """Of one clip's candidates, as fractions. The clip need not be of the set."""
        vectors = [self._vector(text) for text in references]
        holders: dict[Ngram, list[tuple[int, float, float]]] = defaultdict(list)
        for index, vector in enumerate(vectors):
            for ngram, weight in vector.weights.items():
                holders[ngram].append((index, weight, weight / vector.norms[len(ngram) - 1]))

        def score(candidate: _Vector) -> float:
            penalties = [math.exp(-((candidate.length - other.length) ** 2) / (2 * _SIGMA**2)) for other in vectors]
            total = sum(
                min(weight, theirs) * unit / candidate.norms[len(ngram) - 1] * penalties[index]
                for ngram, weight in candidate.weights.items()
                for index, theirs, unit in holders.get(ngram, ())
            )
            return _SCALE * total / (_ORDERS * len(vectors))

        return [score(self._vector(text)) for text in candidates]

    def _ngrams(self, text: str) -> list[Ngram]:
        words = (*normalize_caption(text).split(), *self._end)
        return [words[start : start + n] for n in range(1, _ORDERS + 1) for start in range(len(words) - n + 1)]

    def _vector(self, text: str) -> _Vector:
        weights, squares, length = {}, [0.0] * _ORDERS, 0
        for ngram, count in Counter(self._ngrams(text)).items():
            weights[ngram] = weight = count * self._rarity.get(ngram, self._unseen)
            squares[len(ngram) - 1] += weight * weight
            length += count * (len(ngram) == 2)
        return _Vector(weights, [math.sqrt(square) or 1.0 for square in squares], length)


_STEPS = 10  # the weights are tenths that add up to 1

type _Mix = tuple[float, ...]  # in tenths


@dataclass(frozen=True)
class Tuning:
    """The scores are CIDEr-D on the validation set."""

    weights: dict[str, float]
    score: float
    untuned_score: float
    oracle_score: float


def candidate_scores(
    lists: Sequence[Sequence[Hypothesis]], references: Sequence[Sequence[str]]
) -> list[dict[str, float]]:
    """Each candidate's CIDEr-D, by its text."""
    cider, texts = CiderD(references), [[hypothesis.text for hypothesis in nbest] for nbest in lists]
    return [dict(zip(own, cider.scores(own, truth), strict=True)) for own, truth in zip(texts, references, strict=True)]


def oracle_score(scores: Sequence[dict[str, float]]) -> float:
    """What a reranker that always picked the best candidate would get."""
    return float(np.mean([max(known.values()) for known in scores]))


def tune_weights(
    lists: Sequence[Sequence[Hypothesis]],
    scores: Sequence[dict[str, float]],
    start: Mapping[str, float],
    is_fluent: IsFluent | None,
) -> Tuning:
    """A better mix of the scorers whose weight in `start` is above 0, if there is one.

    From `start`, and from the best single scorer, it moves weight between any two scorers for as long as that helps.
    A round tries about 5 n² mixes of n scorers. Ties go to the mix nearest to `start`.
    """
    names = [name for name, weight in start.items() if weight]
    table = _Table(lists, scores, names, is_fluent)
    result = cache(table.result)
    origin = tuple(round(_STEPS * start[name] / sum(start.values()), 9) for name in names)

    def merit(mix: _Mix) -> tuple[float, float]:
        return result(mix), -float(np.abs(np.subtract(mix, origin)).sum())

    def climb(mix: _Mix) -> _Mix:
        while merit(best := max(_neighbours(mix), key=merit, default=mix)) > merit(mix):
            mix = best
        return mix

    alone = [tuple(float(_STEPS * (name == chosen)) for name in names) for chosen in names]
    best = max([origin, climb(_in_tenths(origin)), climb(max(alone, key=merit))], key=merit)
    weights = dict.fromkeys(start, 0.0) | {name: tenths / _STEPS for name, tenths in zip(names, best, strict=True)}
    return Tuning(weights, result(best), result(origin), oracle_score(scores))


def _in_tenths(mix: _Mix) -> _Mix:
    return tuple(np.diff(np.cumsum([0, *mix]).round()).tolist())


def _neighbours(mix: _Mix) -> list[_Mix]:
    return [
        tuple(tenths + moved * ((index == taker) - (index == giver)) for index, tenths in enumerate(mix))
        for giver, taker in itertools.permutations(range(len(mix)), 2)
        for moved in range(1, int(mix[giver]) + 1)
    ]


class _Table:
    """The lists as padded arrays, from which it picks the captions that `rerank` would."""

    def __init__(
        self,
        lists: Sequence[Sequence[Hypothesis]],
        scores: Sequence[dict[str, float]],
        names: Sequence[str],
        is_fluent: IsFluent | None,
    ) -> None:
        self._lists = [sorted(nbest, key=lambda h: -h.log_prob) for nbest in lists]  # so ties go to the likelier
        shape = len(lists), max(map(len, lists))
        self._values, self._quality = np.zeros((len(names), *shape)), np.zeros(shape)
        self._real = np.arange(shape[1]) < np.array([[len(nbest)] for nbest in lists])
        self._values[:, self._real] = [[h.scores[name] for nbest in self._lists for h in nbest] for name in names]
        self._quality[self._real] = [
            known[h.text] for nbest, known in zip(self._lists, scores, strict=True) for h in nbest
        ]
        self._is_fluent, self._asked, self._disfluent = is_fluent, np.zeros(shape, bool), np.zeros(shape, bool)

    def result(self, mix: _Mix) -> float:
        totals = sum(tenths / _STEPS * values for tenths, values in zip(mix, self._values, strict=True))
        clips = np.arange(len(self._lists))
        while True:  # the detector is asked only about captions that would win
            fluent = self._real & ~self._disfluent
            allowed = np.where(fluent.any(axis=1, keepdims=True), fluent, self._real)
            winners = np.where(allowed, totals, -np.inf).argmax(axis=1)
            new = clips[~self._asked[clips, winners]]
            if self._is_fluent is None or not len(new):
                return float(self._quality[clips, winners].mean())
            verdicts = self._is_fluent([self._lists[clip][winners[clip]].text for clip in new])
            self._asked[new, winners[new]], self._disfluent[new, winners[new]] = True, np.logical_not(verdicts)
