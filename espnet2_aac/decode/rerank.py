"""Hybrid reranking: a weighted sum of the scorers' values, and then the fluency filter.

A third reranking score, not in the paper: how well a candidate agrees with the other samples.

What a scorer sees, and the built-in ones. A scorer gives a number for each of a clip's candidates.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.errors import AacError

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


type Embed = Callable[[Sequence[str]], np.ndarray]  # texts to (N, E)

NO_EMBEDDING_HEAD = (
    "the model was trained without an embedder, so encoder reranking is not possible; "
    "use beam search, or set the weight 'encoder' in rerank_conf to 0"
)


@dataclass(frozen=True)
class Candidates:
    """One clip's."""

    hypotheses: Sequence[Hypothesis]
    audio_embedding: Sequence[float] | None  # of an ensemble: its members', end to end
    audio: Callable[[int], np.ndarray]  # the mono samples (N,), at any sample rate

    @property
    def texts(self) -> list[str]:
        return [hypothesis.text for hypothesis in self.hypotheses]


@dataclass(frozen=True)
class DecoderScore:
    device: str

    def __call__(self, clip: Candidates) -> list[float]:
        return [hypothesis.log_prob for hypothesis in clip.hypotheses]


@dataclass(frozen=True)
class ConsensusScore:
    device: str

    def __call__(self, clip: Candidates) -> list[float]:
        return consensus_scores(clip.texts, [hypothesis.count for hypothesis in clip.hypotheses])


@dataclass(frozen=True)
class EncoderScore:
    """The cosine of the audio's embedding and the caption's, as a mean over an ensemble's members."""

    members: Sequence[tuple[Embed, int]]  # each one's embedder, and the size of its audio embedding

    def embed(self, texts: Sequence[str]) -> list[np.ndarray]:
        """(N, E) for each member."""
        vectors = {key: embed(texts) for key, embed in {id(embed): embed for embed, _ in self.members}.items()}
        for embed, size in self.members:
            _require_size(size, vectors[id(embed)].shape[1])
        return [vectors[id(embed)] for embed, _ in self.members]

    def batch(self, clips: Sequence[Candidates]) -> list[list[float]]:
        """An embedder sees a text once."""
        texts = list(dict.fromkeys(text for clip in clips for text in clip.texts))
        embedders = {id(embed): embed for embed, _ in self.members}
        vectors = {key: dict(zip(texts, embed(texts), strict=True)) for key, embed in embedders.items()}
        ends = np.cumsum([size for _, size in self.members])[:-1]

        def score(clip: Candidates, text: str) -> float:
            parts = zip(np.split(np.array(clip.audio_embedding), ends), self.members, strict=True)
            # An exact mean, which neither the members' order nor a repeated member changes.
            return statistics.mean(_cosine(audio, vectors[id(embed)][text]) for audio, (embed, _) in parts)

        return [[score(clip, text) for text in clip.texts] for clip in clips]


def _require_size(audio: int, caption: int) -> None:
    if audio != caption:
        raise AacError(
            f"the model's audio embeddings have {audio} values, but the embedder's have {caption}; "
            "name the embedder that the model was trained with"
        )


def _cosine(audio: np.ndarray, caption: np.ndarray) -> float:
    _require_size(audio.size, caption.size)
    return float(audio @ caption / max(np.linalg.norm(audio) * np.linalg.norm(caption), 1e-12))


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
