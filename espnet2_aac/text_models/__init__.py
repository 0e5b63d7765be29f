"""Models that read captions: the embedders, and the fluency detector."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from espnet2_aac.config import Conf
from espnet2_aac.registry import Registry

# An embedder is built as `Class(device, **conf)`.
EMBEDDERS = Registry(
    "embedder",
    "embedders",
    "embedder_conf",
    {
        "hashed_words": "espnet2_aac.text_models.embedders:HashedWords",
        "instructor": "espnet2_aac.text_models.instructor:Instructor",
        "sentence_transformers": "espnet2_aac.text_models.embedders:SentenceEmbedder",
    },
)


class Embedder(Protocol):
    """Turns captions into vectors, for the InfoNCE loss and for reranking."""

    def __call__(self, texts: Sequence[str], /) -> np.ndarray:
        """Embed N normalised captions as a float32 array (N, E)."""


def choose_embedder(name: str) -> tuple[str, Conf]:
    """Turn the value of `--embedder` into an embedder's name and settings.

    The value is a registered name, `package.module:Class`, `NAME=MODEL`, or else a sentence-transformers model.
    """
    registered, _, model = name.partition("=")
    if model and registered in EMBEDDERS.table():
        return registered, {"model": model}
    if name in EMBEDDERS.table() or (":" in name and "/" not in name):
        return name, {}
    return "sentence_transformers", {"model": name}
