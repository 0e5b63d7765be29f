"""Stages 5 and 7: a cache in which each distinct caption is embedded once."""

import itertools
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from espnet2_aac.cache.keys import digest, file_digest
from espnet2_aac.cache.results import Piece, Result
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import atomic_open
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError
from espnet2_aac.progress import progress
from espnet2_aac.text_models import Embedder

_PART_SIZE = 2048


class Embeddings(Result):
    """Of some captions. Parts are only ever added: `<digest>.npy` has the vectors of the texts in `<digest>.json`."""

    name = "embeddings"

    def __init__(self, folder: Path, captions: Iterable[str], load_embedder: Callable[[str], Embedder]) -> None:
        self._folder, self._load_embedder = folder, load_embedder
        self._texts = set(map(normalize_caption, captions))

    @property
    def folder(self) -> Path:
        return self._folder

    def is_current(self) -> bool:
        return not self._missing

    def make(self, piece: Piece, device: str) -> None:
        embed = self._load_embedder(device)
        for texts in progress(list(itertools.batched(self._missing, _PART_SIZE)), "embedding"):
            vectors = np.asarray(embed(texts), dtype=np.float32)
            if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
                raise AacError(f"the embedder must give one finite vector a caption, not {vectors.shape}")
            path = self.folder / f"{digest(texts)}.npy"
            with atomic_open(path) as stream:
                np.save(stream, vectors)
            formats.save("embeddings", path.with_suffix(".json"), {"texts": texts, "digest": file_digest(path)})

    def require(self) -> None:
        if self._missing:
            raise AacError(
                f"{self.folder}: {len(self._missing)} captions are not embedded, such as {self._missing[0]!r}. "
                "Run stage 5 (7 for mix-ups) first"
            )

    def vectors(self) -> dict[str, np.ndarray]:
        """By normalised caption. They stay on disk until they are used."""
        self.require()
        vectors: dict[str, np.ndarray] = {}
        for path, index in self._parts.items():
            try:
                if index.get("digest") not in (None, file_digest(path)):
                    raise ValueError("another digest")
                vectors.update(zip(index["texts"], np.asarray(np.load(path, mmap_mode="r")), strict=True))
            except (ValueError, EOFError) as error:
                path.with_suffix(".json").unlink(missing_ok=True)
                raise AacError(f"{path}: damaged. Run again from stage 5, which embeds its captions anew") from error
        return vectors

    @cached_property
    def _parts(self) -> dict[Path, Record]:
        """The whole ones. An index is named after its texts."""
        indexes = {path: formats.load_if_whole("embeddings", path) for path in sorted(self.folder.glob("*.json"))}
        return {
            path.with_suffix(".npy"): index
            for path, index in indexes.items()
            if index and digest(index.get("texts")) == path.stem and path.with_suffix(".npy").exists()
        }

    @cached_property
    def _missing(self) -> list[str]:
        return sorted(self._texts.difference(*(index["texts"] for index in self._parts.values())))
