"""Two caption embedders: any sentence-transformers model, and hashed words, which need no model."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import PositiveInt

from espnet2_aac.config import Conf
from espnet2_aac.data.formats import parse_json
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.pretrained import Asset, hub_layouts
from espnet2_aac.pretrained.hub import fetch, hub_asset, require_vocabulary


def load_sentence_model(source: str, device: str) -> Any:
    """Load a sentence-transformers model from a hub id or a folder, in fp32 and in evaluation mode.

    Raises:
        AacError: It is no such model, or its files are damaged.
    """
    import torch  # here, since these take ten seconds and hashed words need neither
    from sentence_transformers import SentenceTransformer

    folder = fetch(source, hub_layouts.sentence_model)
    # Without this file sentence-transformers would make up a pooling of its own.
    if not (modules := folder / "modules.json").is_file():
        raise AacError(f"{source}: not a sentence-transformers model: it has no modules.json")
    try:
        kinds = set(map(hub_layouts.module_kind, parse_json(modules.read_bytes(), modules)))
        # Only the library knows the files of its rarer modules, so it gets such a model's name.
        name = str(folder) if kinds <= set(hub_layouts.SENTENCE_MODULES) else os.path.expanduser(source)
        model = SentenceTransformer(name, device=device, model_kwargs={"dtype": torch.float32})
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each of its modules and weight formats has errors of its own
        raise AacError(f"{source}: the model cannot be loaded ({first_line(error)})") from error
    if "Transformer" in kinds:
        require_vocabulary(model.tokenizer, source)
    return model.eval()


class SentenceEmbedder:
    """Embeds captions with a sentence-transformers `model`, without any instruction or prompt."""

    def __init__(self, device: str, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
        self._model = load_sentence_model(model, device)
        self._batch_size = 16 if device == "cpu" else 64  # larger batches do not fit a CPU's cache

    @staticmethod
    def assets(conf: Conf) -> list[Asset]:
        """List the sentence-transformers model as a download."""
        return [hub_asset(conf["model"], hub_layouts.sentence_model)]

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Embed N captions as an array (N, E)."""
        return self._model.encode(list(texts), prompt="", batch_size=self._batch_size, show_progress_bar=False)


class HashedWords:
    """Embeds a caption as the sum of a fixed pseudo-random vector for each of its words and pairs of words.

    Captions are near when they share words. It knows no synonyms.

    Args:
        size: The width of an embedding.
        pair_weight: The weight of a pair of neighbouring words, where a word has 1. Only pairs reflect word order.
    """

    def __init__(self, device: str, size: PositiveInt = 384, pair_weight: float = 0.5) -> None:
        self._size, self._pair_weight = size, pair_weight

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Embed N captions as unit vectors (N, size), from hashes of their words and pairs of words."""
        vectors = np.zeros((len(texts), self._size), np.float32)
        for vector, words in zip(vectors, map(str.split, texts), strict=True):
            pairs = map(" ".join, itertools.pairwise(words))
            for term, weight in (dict.fromkeys(words, 1.0) | dict.fromkeys(pairs, self._pair_weight)).items():
                vector += weight * self._direction(term)
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    def _direction(self, term: str) -> np.ndarray:
        """Return the pseudo-random vector of a word or a pair of words.

        It comes from a hash, which unlike a random generator is the same in every version of every library.
        """
        return np.frombuffer(hashlib.shake_128(term.encode()).digest(self._size), np.uint8) - np.float32(127.5)
