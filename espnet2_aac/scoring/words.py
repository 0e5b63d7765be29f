"""The words that a system's captions miss, and those that they invent."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from espnet2_aac.text import normalize_caption

_FUNCTION_WORDS = re.compile(
    "a|an|the|some|and|or|but|as|while|when|then|that|which|of|in|on|at|to|by|with|from|for|into|is|are|was|were"
    "|be|been|being|it|its|their|they|them|there|this|has|have|can"
)


@dataclass(frozen=True)
class WordErrors:
    missed: list[str]  # two references have it, or the only one, and the caption has not
    invented: list[str]  # the caption has it, and no reference


class Vocabulary:
    """A set's words. `chirp`, `chirps` and `chirping` are one, under the form that `texts` have most often."""

    def __init__(self, texts: Iterable[str]) -> None:
        counts = Counter(word for text in texts for word in normalize_caption(text).split())
        self._forms = {_stem(word): word for word, _ in reversed(counts.most_common())}

    def errors(self, caption: str, references: Sequence[str]) -> WordErrors:
        said, heard = self._words(caption), Counter(word for text in references for word in self._words(text))
        agreed = {word for word, count in heard.items() if count >= min(2, len(references))}
        return WordErrors(sorted(agreed - said), sorted(said - heard.keys()))

    def _words(self, text: str) -> set[str]:
        words = (word for word in normalize_caption(text).split() if not _FUNCTION_WORDS.fullmatch(word))
        return {self._forms.get(_stem(word), word) for word in words}


@cache
def _stem(word: str) -> str:
    """Without a regular English ending. `ring` and `speed` have none, and `hum` joins `humming`."""
    word = re.sub(r"(?<=..[^su])s$", "", word)
    word = re.sub(r"^(.*[aeiouy].*)(ing|(?<!e)ed)$", r"\1", word)
    word = re.sub(r"(?<=..)e$", "", word)
    return re.sub(r"(?<=..)i$", "y", re.sub(r"([^aeiou])\1$", r"\1", word))
