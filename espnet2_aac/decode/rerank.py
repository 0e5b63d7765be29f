"""The paper's hybrid reranking: scorers rate each candidate, a weighted sum ranks them, and fluency filters them."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.errors import AacError

type Embed = Callable[[Sequence[str]], np.ndarray]  # turns N texts into embeddings (N, E)
type IsFluent = Callable[[Sequence[str]], Sequence[bool]]

_ORDERS = (1, 2, 3, 4)  # the lengths of the n-grams that consensus counts
NO_EMBEDDING_HEAD = (
    "the model was trained without an embedder, so encoder reranking is not possible; "
    "use beam search, or set the weight 'encoder' in rerank_conf to 0"
)


@dataclass(frozen=True)
class Candidates:
    """One clip's candidate captions and its audio, as a scorer gets them.

    A scorer is built as `Class(device, **scorers_conf[name])`, is called with a `Candidates`, and returns a finite
    number for each candidate. Higher is better. An optional method `batch(clips)` scores several clips at once.

    Attributes:
        hypotheses: The candidates, each with its `text`, its `log_prob` and the `count` of times that it was sampled.
        audio_embedding: The model's embedding of the clip, or None. An ensemble's members' are concatenated.
        audio: A function that takes a sample rate in Hz and returns the clip's mono samples (N,) at that rate.
    """

    hypotheses: Sequence[Hypothesis]
    audio_embedding: Sequence[float] | None
    audio: Callable[[int], np.ndarray]

    @property
    def texts(self) -> list[str]:
        """The candidates' normalised captions."""
        return [hypothesis.text for hypothesis in self.hypotheses]


@dataclass(frozen=True)
class DecoderScore:
    """Scores each candidate by its mean log-probability per token, the paper's decoder score."""

    device: str

    def __call__(self, clip: Candidates) -> list[float]:
        """Return each candidate's mean log-probability per token."""
        return [hypothesis.log_prob for hypothesis in clip.hypotheses]


@dataclass(frozen=True)
class ConsensusScore:
    """Scores each candidate by how many n-grams it shares with the clip's other samples. It is not in the paper."""

    device: str

    def __call__(self, clip: Candidates) -> list[float]:
        """Return each candidate's n-gram agreement with the clip's other samples."""
        return consensus_scores(clip.texts, [hypothesis.count for hypothesis in clip.hypotheses])


@dataclass(frozen=True)
class EncoderScore:
    """Scores each candidate by the cosine of the audio's embedding and the caption's, the paper's encoder score.

    An ensemble's score is the mean of its members'.
    """

    members: Sequence[tuple[Embed, int]]  # each model's embedder, and the size of its audio embedding

    def embed(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Embed N texts for each member of the ensemble, as (N, E). An embedder that members share runs once."""
        distinct = {id(embed): embed for embed, _ in self.members}
        vectors = {key: embed(texts) for key, embed in distinct.items()}
        for embed, size in self.members:
            if size != (found := vectors[id(embed)].shape[1]):
                raise AacError(
                    f"the model's audio embeddings have {size} values, but the embedder's have {found}; "
                    "name the embedder that the model was trained with"
                )
        return [vectors[id(embed)] for embed, _ in self.members]

    def batch(self, clips: Sequence[Candidates]) -> list[list[float]]:
        """Score the candidates of several clips. A text that occurs in several is embedded once."""
        texts = list(dict.fromkeys(text for clip in clips for text in clip.texts))
        by_member = [dict(zip(texts, vectors, strict=True)) for vectors in self.embed(texts)]
        ends = np.cumsum([size for _, size in self.members])[:-1]

        def score(clip: Candidates, text: str) -> float:
            """Return the cosine of a clip's and a caption's embeddings, averaged over the ensemble's members."""
            parts = zip(np.split(np.array(clip.audio_embedding), ends), by_member, strict=True)
            # An exact mean, which neither the members' order nor a repeated member changes.
            return statistics.mean(_cosine(audio, vectors[text]) for audio, vectors in parts)

        return [[score(clip, text) for text in clip.texts] for clip in clips]


def with_scores(
    lists: Sequence[Sequence[Hypothesis]], scores: Mapping[str, Sequence[Sequence[float]]]
) -> list[list[Hypothesis]]:
    """Return each clip's candidates with their scores attached. `scores[name][clip][rank]` is one scorer's value."""
    return [
        [h.scored({name: values[clip][rank] for name, values in scores.items()}) for rank, h in enumerate(hypotheses)]
        for clip, hypotheses in enumerate(lists)
    ]


def weighted_score(hypothesis: Hypothesis, weights: Mapping[str, float]) -> float:
    """Sum a candidate's scores, each times its scorer's weight."""
    return sum(weight * hypothesis.scores[name] for name, weight in weights.items() if weight)


def rerank(
    lists: Sequence[Sequence[Hypothesis]], weights: Mapping[str, float], is_fluent: IsFluent | None
) -> list[list[Hypothesis]]:
    """Sort each clip's candidates by their weighted score, and move the best fluent one to the front.

    Ties go to the likelier caption. Fluency is checked only until a fluent one is found. If there is none, the best
    stays first, marked as disfluent.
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


def consensus_scores(texts: Sequence[str], counts: Sequence[int]) -> list[float]:
    """Rate each text from 0 to 1 by the mean cosine of its n-gram counts with those of every other sample.

    `counts` says how often each text was sampled. One that was sampled three times is compared with itself twice.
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
    """Count the n-grams of one length in a caption, and scale the counts to a vector of length 1."""
    counts = Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))
    norm = math.hypot(*counts.values())
    return {ngram: count / norm for ngram, count in counts.items()}


def _cosine(audio: np.ndarray, caption: np.ndarray) -> float:
    """Compute the cosine similarity of an audio embedding and a caption embedding."""
    return float(audio @ caption / max(np.linalg.norm(audio) * np.linalg.norm(caption), 1e-12))
