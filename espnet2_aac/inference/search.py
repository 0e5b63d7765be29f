"""Audio embeddings from earlier searches. An entry is named after its model and its samples, so none can be stale."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from espnet2_aac.audio.clips import wave_digest
from espnet2_aac.audio.windows import Window
from espnet2_aac.cache.keys import digest
from espnet2_aac.data import formats

logger = logging.getLogger(__name__)


class SearchCache:
    def __init__(self, model_identity: str, embed: Callable[[Window], np.ndarray]) -> None:
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._folder, self._embed, self._is_writable = Path(root, "espnet2_aac", "search", model_identity), embed, True

    def embedding(self, window: Window) -> np.ndarray:
        key = digest(self._folder.name, wave_digest(window.wave), window.sample_rate)
        path = self._folder / f"{key}.json"
        stored = formats.load_if_whole("search_cache", path) if os.path.isfile(path) else None
        if stored is not None and stored["key"] == key:
            return np.array(stored["embedding"], np.float32)
        embedding = self._embed(window)
        try:
            if self._is_writable:
                formats.save_lines("search_cache", path, [{"key": key, "embedding": embedding.tolist()}])
        except OSError as error:
            self._is_writable = False
            logger.warning("%s: %s, so the next search encodes again. Set XDG_CACHE_HOME", self._folder, error.strerror)
        return embedding
