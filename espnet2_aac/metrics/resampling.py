"""The metrics that are no mean over clips, as functions of a resample."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from espnet2_aac.metrics.statistics import Statistic, weighted_mean


def bleu_statistic(candidates: Sequence[str], references: Sequence[Sequence[str]], order: int) -> Statistic:
    """BLEU pools its n-gram counts and lengths over the set."""
    rows = []
    for candidate, texts in zip(candidates, references, strict=True):
        words, others = candidate.split(), [text.split() for text in texts]
        row = [len(words), min((len(other) for other in others), key=lambda n: (abs(n - len(words)), n))]
        for n in range(1, order + 1):
            allowed: Counter[tuple[str, ...]] = Counter()
            for other in others:
                allowed |= _ngrams(other, n)
            row += [(_ngrams(words, n) & allowed).total(), max(0, len(words) - n + 1)]
        rows.append(row)
    counts = np.array(rows, dtype=float)

    def statistic(draws: np.ndarray) -> np.ndarray:
        totals = draws @ counts
        precisions = totals[:, 2::2] / np.maximum(totals[:, 3::2], 1)
        brevity = np.exp(np.minimum(0, 1 - totals[:, 1] / np.maximum(totals[:, 0], 1e-9)))
        return brevity * precisions.prod(axis=1) ** (1 / order)

    return statistic


def meteor_statistic(per_clip: Sequence[float], references: Sequence[Sequence[str]]) -> Statistic:
    """METEOR pools counts that it does not report. A mean weighted by length resamples nearly alike."""
    lengths = [np.mean([len(text.split()) for text in texts]) for texts in references]
    return weighted_mean(np.array(per_clip), np.array(lengths))


def vocabulary_statistic(candidates: Sequence[str]) -> Statistic:
    clips_of = defaultdict(list)
    for clip, candidate in enumerate(candidates):
        for word in set(candidate.split()):
            clips_of[word].append(clip)
    return lambda draws: sum((draws[:, clips].any(axis=1) for clips in clips_of.values()), np.zeros(len(draws)))


def _ngrams(words: list[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + n]) for start in range(len(words) - n + 1))
