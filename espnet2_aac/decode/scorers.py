"""What a scorer sees, and the built-in ones. A scorer gives a number for each of a clip's candidates."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from espnet2_aac.decode.consensus import consensus_scores
from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.errors import AacError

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
