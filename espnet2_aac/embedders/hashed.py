"""An embedder that needs no model: each word and pair of words stands for a fixed random direction."""

import hashlib
import itertools
from collections.abc import Sequence

import numpy as np

from espnet2_aac.errors import AacError


class HashedWords:
    """Captions are near when they share words. It knows no synonyms.

    Args:
        pair_weight: of a pair of neighbouring words, where a word has 1. Only pairs tell the words' order.
    """

    def __init__(self, device: str, size: int = 384, pair_weight: float = 0.5) -> None:
        if size < 1:
            raise AacError(f"embedder_conf: size must be above 0, not {size}")
        self._size, self._pair_weight = size, pair_weight

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        vectors = np.zeros((len(texts), self._size), np.float32)
        for vector, words in zip(vectors, map(str.split, texts), strict=True):
            pairs = map(" ".join, itertools.pairwise(words))
            for term, weight in (dict.fromkeys(words, 1.0) | dict.fromkeys(pairs, self._pair_weight)).items():
                vector += weight * self._direction(term)
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    def _direction(self, term: str) -> np.ndarray:
        """From a hash, which unlike a random generator is the same in every version of every library."""
        return np.frombuffer(hashlib.shake_128(term.encode()).digest(self._size), np.uint8) - np.float32(127.5)
