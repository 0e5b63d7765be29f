"""Scores captions against references. This file holds the contract that every metric follows.

Each metric or family has a module, and `catalog` lists them by name. `score` runs them, and `statistics` gives their
confidence intervals. A metric imports its libraries inside `compute`, so that listing the metrics stays quick.
"""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from espnet2_aac.data.captions import lack_spaces, normalize_caption
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.metrics import java
from espnet2_aac.metrics.statistics import Score

_UNSPACED_CHARACTER = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")  # Thai to Myanmar, Khmer, kana to Han


class AbsMetric(ABC):
    """A metric scores each clip's caption, and a set's score is by default the mean over its clips.

    Attributes:
        name: The key in `scores.json`, and the word for `--metrics`.
        label: The name that tables show.
        is_count: Whether tables show the score as a whole number. Any other score is shown in percent.
    """

    name: str
    label: str
    is_count = False

    def obstacle(self) -> str | None:
        """Return why this machine cannot compute the metric and how to mend that, or None if it can."""
        return None

    @abstractmethod
    def compute(self, captions: "CaptionSet") -> Score:
        """Score a system's captions, usually as `mean_score` of one number for each clip.

        Raises:
            Exception: Any failure is recorded under `not_computed`, and costs no other metric's score.
        """


class PooledMetric(AbsMetric):
    """A metric whose score for a set is not the mean over its clips, such as BLEU, which pools its counts."""

    @abstractmethod
    def restore(self, captions: "CaptionSet", value: float, per_clip: Sequence[float]) -> Score:
        """Rebuild a stored score so that it can be resampled, with no Java and no model."""


@dataclass(frozen=True)
class Tokenized:
    """Normalised captions with one space between tokens, and a description of the tokenizer."""

    candidates: list[str]
    references: list[list[str]]
    tokenizer: str


@dataclass(frozen=True)
class CaptionSet:
    """One system's captions for a set of clips, with their references. It is what a metric is given.

    Attributes:
        names: The clips' file names.
        candidates: The system's caption for each clip, as written.
        references: Each clip's reference captions, as written.
        data_dir: The data directory that lists the clips, if there is one.
        use_java: Whether `tokenized` may run Stanford's tokenizer.
    """

    names: Sequence[str]
    candidates: Sequence[str]
    references: Sequence[Sequence[str]]
    data_dir: Path | None = None
    use_java: bool = True
    _results: dict[str, Score | str] = field(default_factory=dict)  # a score, or why there is none

    @cached_property
    def tokenized(self) -> Tokenized:
        """The captions split into words, or into characters if they are in a script without spaces."""
        texts = [normalize_caption(text) for text in itertools.chain(self.candidates, *self.references)]
        if lack_spaces(self.candidates) or lack_spaces(itertools.chain(*self.references)):
            texts, tokenizer = list(map(split_characters, texts)), "characters, on normalised captions without spaces"
        elif not self.use_java:
            tokenizer = "spaces, on normalised captions"
        else:
            try:
                texts, tokenizer = java.tokenize(texts), "Stanford's PTB tokenizer, on normalised captions"
            except AacError as error:
                tokenizer = f"spaces, on normalised captions, since {error}"
        remaining = iter(texts)
        candidates = [next(remaining) for _ in self.candidates]
        return Tokenized(candidates, [[next(remaining) for _ in clip] for clip in self.references], tokenizer)

    def score(self, metric: AbsMetric) -> Score:
        """Return a metric's score, computing it only once, so that metrics can build on each other.

        Raises:
            AacError: if the metric cannot run on this machine, fails, or gives a score that is not a finite number.
        """
        if metric.name not in self._results:
            try:
                result = metric.obstacle() or metric.compute(self)
                if isinstance(result, Score) and not np.isfinite([result.value, *(result.per_clip or ())]).all():
                    result = f"{metric.label} gave a score that is not a finite number"
            except AacError as error:
                result = str(error)
            except Exception as error:
                result = f"{metric.label} failed with {type(error).__name__}: {first_line(error)[:200]}"
            self._results[metric.name] = result
        if isinstance(result := self._results[metric.name], str):
            raise AacError(result)
        return result

    def clip_scores(self, metric: AbsMetric) -> np.ndarray:
        """Return each clip's score under another metric."""
        return np.array(self.score(metric).per_clip)


def split_characters(text: str) -> str:
    """Make each Chinese, Japanese or Thai character a word, as sacreBLEU does for Chinese. Latin words stay whole."""
    return " ".join(_UNSPACED_CHARACTER.sub(r" \g<0> ", text).split())
