"""Hybrid reranking: the decoder's and the encoder's scores, weighted, and then the fluency filter."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from espnet2_aac.decode.consensus import consensus_scores
from espnet2_aac.decode.hypothesis import Hypothesis, NBest
from espnet2_aac.errors import AacError
from espnet2_aac.settings.inference import RerankWeights

type Embed = Callable[[Sequence[str]], np.ndarray]  # texts to (N, E)
type IsFluent = Callable[[Sequence[str]], Sequence[bool]]

NO_EMBEDDING_HEAD = (
    "the model was trained without an embedder, so encoder reranking is not possible; "
    "use beam search, or set the weight 'encoder' in rerank_conf to 0"
)


def add_scores(lists: Sequence[NBest], embed: Embed | None) -> list[list[Hypothesis]]:
    """Fill in each candidate's consensus and, given `embed`, its similarity. A text is embedded once."""
    vectors = {}
    if embed is not None:
        if any(nbest.audio_embedding is None for nbest in lists):
            raise AacError(NO_EMBEDDING_HEAD)
        texts = list(dict.fromkeys(h.text for nbest in lists for h in nbest.hypotheses))
        vectors = dict(zip(texts, embed(texts), strict=True))

    scored = []
    for nbest in lists:
        audio = np.array(nbest.audio_embedding)
        agreement = consensus_scores([h.text for h in nbest.hypotheses], [h.count for h in nbest.hypotheses])
        scored.append(
            [
                replace(h, consensus=consensus, similarity=_cosine(audio, vectors[h.text]) if vectors else None)
                for h, consensus in zip(nbest.hypotheses, agreement, strict=True)
            ]
        )
    return scored


def weighted_score(hypothesis: Hypothesis, weights: RerankWeights) -> float:
    score = weights.decoder * hypothesis.log_prob
    for weight, value in (weights.encoder, hypothesis.similarity), (weights.consensus, hypothesis.consensus):
        if weight:
            if value is None:
                raise AacError("a reranking weight is above 0, but its score was not computed")
            score += weight * value
    return score


def rerank(
    lists: Sequence[Sequence[Hypothesis]], weights: RerankWeights, is_fluent: IsFluent | None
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


def _cosine(audio: np.ndarray, caption: np.ndarray) -> float:
    if audio.shape != caption.shape:
        raise AacError(
            f"the model's audio embeddings have {audio.size} values, but the embedder's have {caption.size}; "
            "name the embedder that the model was trained with"
        )
    return float(audio @ caption / max(np.linalg.norm(audio) * np.linalg.norm(caption), 1e-12))
