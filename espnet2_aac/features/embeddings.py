"""Stages 5 and 7: a cache in which each distinct caption is embedded once."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from espnet2_aac.embedders import Embedder
from espnet2_aac.errors import AacError
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.atomic import atomic_open
from espnet2_aac.fileio.fingerprint import digest
from espnet2_aac.progress import progress
from espnet2_aac.text import normalize_caption

_PART_SIZE = 2048


class EmbeddingCache:
    """Parts that are only ever added: `<digest>.npy` holds the vectors of the texts in `<digest>.json`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._vectors: dict[str, np.ndarray] = {}
        for index in sorted(folder.glob("*.json")):
            self._read_part(index)

    def missing(self, captions: Iterable[str]) -> list[str]:
        return sorted({normalize_caption(caption) for caption in captions} - self._vectors.keys())

    def add(self, captions: Iterable[str], embed: Embedder) -> None:
        for texts in progress(list(itertools.batched(self.missing(captions), _PART_SIZE)), "embedding"):
            vectors = np.asarray(embed(texts), dtype=np.float32)
            if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
                raise AacError(f"the embedder must give one finite vector a caption, not {vectors.shape}")
            index = self.folder / f"{digest(texts)}.json"
            with atomic_open(index.with_suffix(".npy")) as stream:
                np.save(stream, vectors)
            formats.save("embeddings", index, {"texts": texts})
            self._read_part(index)

    def __getitem__(self, caption: str) -> np.ndarray:
        return self._vectors[normalize_caption(caption)]

    def _read_part(self, index: Path) -> None:
        texts, path = formats.load("embeddings", index)["texts"], index.with_suffix(".npy")
        try:
            self._vectors.update(zip(texts, np.asarray(np.load(path, mmap_mode="r")), strict=True))
        except (ValueError, EOFError, FileNotFoundError) as error:
            raise AacError(f"{path}: damaged or missing; delete {index} and run stage 5 again") from error
