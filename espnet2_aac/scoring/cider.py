"""CIDEr-D for many candidates a clip. It equals aac-metrics' value, which weighs the references anew at each call."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from espnet2_aac.errors import AacError
from espnet2_aac.text import normalize_caption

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
