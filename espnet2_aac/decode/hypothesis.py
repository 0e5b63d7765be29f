"""What decoding returns."""

from dataclasses import dataclass, field, replace
from typing import Self


@dataclass(frozen=True)
class TokenSequence:
    tokens: tuple[int, ...]  # without the start token, with EOS
    log_prob: float  # the mean per token, at temperature 1 and with no filter
    count: int = 1  # how many samples it stands for


@dataclass(frozen=True)
class Hypothesis:
    """One candidate caption. A score that was not computed is None."""

    text: str
    log_prob: float  # the decoder score: the mean per token, EOS included
    score: float  # what the list is ranked by
    count: int = 1  # how many samples gave this text
    similarity: float | None = None  # the encoder score: a cosine
    consensus: float | None = None
    fluent: bool | None = None
    scores: dict[str, float] = field(default_factory=dict, hash=False)  # by scorer, the three above included

    def scored(self, scores: dict[str, float]) -> Self:
        return replace(self, scores=scores, similarity=scores.get("encoder"), consensus=scores.get("consensus"))


@dataclass(frozen=True)
class NBest:
    """One clip's candidates, best first."""

    hypotheses: tuple[Hypothesis, ...]
    audio_embedding: tuple[float, ...] | None
