"""How a caption is normalised, for training, reranking and scoring alike."""

import re
import string
import unicodedata
from collections.abc import Iterable

MAX_CAPTION_CHARACTERS = 1000  # Clotho's and AudioCaps' longest have under 300

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Typed as apostrophes, though Unicode has them as an accent and a letter; and the dashes that stand between words.
_LOOKALIKES = str.maketrans({"´": "", "ʼ": "", "—": " ", "―": " "})
_VARIATION_SELECTORS = re.compile("[\ufe00-\ufe0f]")
# Thai, Lao, Myanmar, Khmer, kana and Han
_UNSPACED_SCRIPTS = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{5}")


def normalize_caption(caption: str) -> str:
    """Lower-case, in one Unicode form, with single spaces.

    Punctuation, symbols and invisible characters are deleted, so `walkie-talkie` is one word.
    """
    if caption.isascii():
        return " ".join(caption.lower().translate(_NO_PUNCTUATION).split())
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFC", caption).translate(_LOOKALIKES))
    text = _VARIATION_SELECTORS.sub("", text.translate(_LOOKALIKES))
    kept = "".join(c for c in text if not unicodedata.category(c).startswith(("P", "S", "Cf")))
    return " ".join(unicodedata.normalize("NFKC", kept.lower()).split())


def lack_spaces(captions: Iterable[str]) -> bool:
    """Whether over a tenth are in a script without spaces between words, and were not split into words."""
    found = [bool(_UNSPACED_SCRIPTS.search(caption)) for caption in captions]
    return sum(found) > len(found) / 10
