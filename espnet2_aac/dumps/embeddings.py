"""Stages 5 and 7: embeds each distinct caption once, as the target of the InfoNCE loss."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from espnet2_aac.cache.keys import file_digest
from espnet2_aac.cache.shards import ShardedResult, discarding_if_damaged
from espnet2_aac.data.atomic import atomic_open
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError
from espnet2_aac.text_models import Embedder


class _Caption(NamedTuple):
    id: str  # the normalised text


class Embeddings(ShardedResult[_Caption]):
    """The embeddings of some captions. A shard's payload is a NumPy matrix, with a row for each caption.

    `folder` is named after the embedder, so a record's key covers only its text.
    """

    name, stage, payload_suffix = "embeddings", 5, ".npy"
    fields = frozenset({"id", "row", "checksum"})
    shard_size = 2048

    def __init__(self, folder: Path, captions: Iterable[str], load_embedder: Callable[[str], Embedder]) -> None:
        super().__init__(folder)
        self._captions, self._load_embedder = captions, cache(load_embedder)

    def list_items(self) -> list[_Caption]:
        return list(map(_Caption, sorted(set(map(normalize_caption, self._captions)))))

    def identify(self, items: Sequence[_Caption]) -> object:
        return [caption.id for caption in items]

    def compute(self, items: Sequence[_Caption], payload: Path, device: str) -> list[Record]:
        vectors = np.asarray(self._load_embedder(device)([caption.id for caption in items]), dtype=np.float32)
        if vectors.ndim != 2 or len(vectors) != len(items) or not np.isfinite(vectors).all():
            raise AacError(f"the embedder must give one finite vector a caption, not {vectors.shape}")
        with atomic_open(payload) as stream:
            np.save(stream, vectors)
        checksum = file_digest(payload)
        return [{"id": caption.id, "row": row, "checksum": checksum} for row, caption in enumerate(items)]

    def require(self) -> dict[str, Record]:
        if self.missing:
            raise AacError(
                f"{self.folder}: {len(self.missing)} captions are not embedded, such as {self.missing[0].id!r}. "
                "Run stage 5 (7 for mix-ups) first"
            )
        return self.records

    def vectors(self) -> dict[str, np.ndarray]:
        """Return the embeddings by normalised caption. They stay on disk until they are used."""
        records, matrices = self.require(), {}
        for name, checksum in {record["shard"]: record["checksum"] for record in records.values()}.items():
            with discarding_if_damaged(self.shard_file(name), self.stage):
                if file_digest(self.payload(name)) != checksum:
                    raise AacError(f"{self.payload(name)}: damaged")
            matrices[name] = np.asarray(np.load(self.payload(name), mmap_mode="r"))
        return {text: matrices[record["shard"]][record["row"]] for text, record in records.items()}
