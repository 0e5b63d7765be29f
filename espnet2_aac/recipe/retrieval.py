"""Stage 12: text-to-audio retrieval, where each reference caption is a query for its own clip among the set's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from espnet2_aac.errors import AacError
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.fingerprint import Fingerprint, digest
from espnet2_aac.fileio.output import Stamped
from espnet2_aac.recipe.reranking import Reranker
from espnet2_aac.recipe.score_store import scorer_identity
from espnet2_aac.text import normalize_caption

RETRIEVAL_FILE = "retrieval.json"


def retrieval_figures(similarities: np.ndarray, relevant: Sequence[int]) -> dict[str, float]:
    """`similarities` are (queries, clips). A tie counts against the relevant clip."""
    ranks = (similarities >= similarities[np.arange(len(relevant)), relevant][:, None]).sum(axis=1)
    recalls = {f"recall_at_{depth}": float(np.mean(ranks <= depth)) for depth in (1, 5, 10)}
    return recalls | {"map_at_10": float(np.mean((ranks <= 10) / ranks))}


@dataclass(frozen=True)
class Retrieval(Stamped):
    """From the audio embeddings of the n-best lists, so it needs no audio."""

    name, stage = "retrieval", 12
    reranker: Reranker
    set_name: str

    @property
    def folder(self) -> Path:
        return self.reranker.experiment.decode_dir(self.set_name)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        source, references = self.reranker.source, [clip.captions for clip in self.reranker.clips(self.set_name)]
        if not all(card.embedder for card in source.cards):
            raise AacError("--retrieval needs a model that was trained with an embedder")
        embedder = scorer_identity(source.pipeline("cpu"), "encoder")
        value = digest(self.reranker.decoding(self.set_name).digest, embedder, references)
        return Fingerprint(self.folder, self.name, value, (RETRIEVAL_FILE,))

    def write(self, device: str) -> None:
        clips, lists = self.reranker.clips(self.set_name), self.reranker.decoding(self.set_name).lists()
        queries = [normalize_caption(text) for clip in clips for text in clip.captions]
        texts = self.reranker.source.pipeline(device).embed_text(queries)
        ends = np.cumsum([own.shape[1] for own in texts])[:-1]
        audio = np.split(np.array([lists[clip.id].audio_embedding for clip in clips]), ends, axis=1)
        similarities = sum(_unit(text) @ _unit(own).T for text, own in zip(texts, audio, strict=True))
        relevant = [index for index, clip in enumerate(clips) for _ in clip.captions]
        figures = retrieval_figures(np.asarray(similarities), relevant)
        formats.save(
            "retrieval", self.folder / RETRIEVAL_FILE, figures | {"queries": len(queries), "clips": len(clips)}
        )

    def summary(self) -> str:
        self.require()
        found = formats.load("retrieval", self.folder / RETRIEVAL_FILE)
        recalls = ", ".join(f"R@{depth} {100 * found[f'recall_at_{depth}']:.1f}" for depth in (1, 5, 10))
        return (
            f"Text-to-audio retrieval, {found['queries']:,} queries over {found['clips']:,} clips: "
            f"{recalls}, mAP@10 {100 * found['map_at_10']:.1f}."
        )


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
