"""How a caption is normalised, for training, reranking and scoring alike."""

import string

MAX_CAPTION_CHARACTERS = 1000  # Clotho's and AudioCaps' longest have under 300

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalize_caption(caption: str) -> str:
    """Lower-case, delete ASCII punctuation (`walkie-talkie` is one word) and leave single spaces."""
    return " ".join(caption.lower().translate(_NO_PUNCTUATION).split())
