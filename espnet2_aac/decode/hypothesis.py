"""The candidate captions that decoding returns, and their form in `nbest.jsonl` and `ranked.jsonl`."""

from dataclasses import asdict, dataclass, field, replace
from typing import Self

from espnet2_aac.data.formats import Record


@dataclass(frozen=True)
class TokenSequence:
    """One finished caption as tokens, as sampling and beam search return it."""

    tokens: tuple[int, ...]  # without the start token, with EOS
    log_prob: float  # the mean per token, at temperature 1 and with no filter
    count: int = 1  # how many samples it stands for


@dataclass(frozen=True)
class Hypothesis:
    """One candidate caption with its scores. A score that was not computed is None."""

    text: str
    log_prob: float  # the decoder score: the mean per token, EOS included
    score: float  # what the list is ranked by
    count: int = 1  # how many samples gave this text
    similarity: float | None = None  # the encoder score: a cosine
    consensus: float | None = None
    fluent: bool | None = None
    scores: dict[str, float] = field(default_factory=dict, hash=False)  # by scorer, the three above included

    def scored(self, scores: dict[str, float]) -> Self:
        """Return a copy that holds these scores, given by the scorer's name."""
        return replace(self, scores=scores, similarity=scores.get("encoder"), consensus=scores.get("consensus"))


@dataclass(frozen=True)
class NBest:
    """One clip's candidate captions, best first, with the clip's audio embedding."""

    hypotheses: tuple[Hypothesis, ...]
    audio_embedding: tuple[float, ...] | None


def nbest_record(clip_id: str, nbest: NBest) -> Record:
    """Turn one clip's candidates into a line of an n-best file."""
    candidates = [{k: v for k, v in asdict(hypothesis).items() if v != {}} for hypothesis in nbest.hypotheses]
    return {"id": clip_id, "candidates": candidates, "audio_embedding": nbest.audio_embedding}


def parse_nbest(record: Record) -> NBest:
    """Turn a line of an n-best file back into one clip's candidates."""
    embedding = record["audio_embedding"]
    return NBest(tuple(Hypothesis(**candidate) for candidate in record["candidates"]), embedding and tuple(embedding))
