"""Batches for ESPnet's trainer, read ahead of the step that needs them.

From examples to the tensors of a batch.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from espnet2.iterators.abs_iter_factory import AbsIterFactory
from torch import Tensor

from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.model_io.tokenizer import CaptionTokenizer
from espnet2_aac.train.batches import EpochPlan, validation_batches
from espnet2_aac.train.examples import Example

type Item = tuple[str, dict[str, Any]]
type Batch = tuple[list[str], dict[str, Any]]


def preprocess(
    tokenizer: CaptionTokenizer, embeddings: Mapping[str, np.ndarray] | None, _uid: str, data: dict[str, Any]
) -> dict[str, Any]:
    """Captions become tokens. The InfoNCE target is the embedding of the first, the drawn one in training."""
    processed = {"speech": data["speech"], "text": [tokenizer.encode(caption) for caption in data["text"]]}
    processed |= {"references": data["references"], "start": data["start"]}
    if embeddings is not None:
        processed["embedding"] = embeddings[normalize_caption(data["text"][0])]
    return processed


def collate(pad_id: int, items: Sequence[Item]) -> Batch:
    """`text` (C, L) holds every caption of the batch, and `text_clip` (C,) the clip of each."""
    speech, speech_lengths = _pad([data["speech"] for _, data in items], 0)
    text, text_lengths = _pad([np.array(text, np.int64) for _, data in items for text in data["text"]], pad_id)
    batch: dict[str, Any] = {
        "speech": speech,
        "speech_lengths": speech_lengths,
        "text": text,
        "text_lengths": text_lengths,
        "text_clip": torch.tensor([clip for clip, (_, data) in enumerate(items) for _ in data["text"]]),
        "references": [data["references"] for _, data in items],
    }
    if items[0][1].get("start") is not None:
        batch["starts"] = torch.tensor([data["start"] for _, data in items for _ in data["text"]])
    if "embedding" in items[0][1]:
        batch["embedding"] = torch.from_numpy(np.stack([data["embedding"] for _, data in items]))
    return [uid for uid, _ in items], batch


def _pad(rows: Sequence[np.ndarray], value: int) -> tuple[Tensor, Tensor]:
    """In NumPy: PyTorch would give each of the loader's threads an OpenMP team. With more threads than cores, the
    trainer's own team sleeps between operators, and a second core gains nothing."""
    lengths = list(map(len, rows))
    padded = np.full((len(rows), max(lengths), *rows[0].shape[1:]), value, rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded), torch.tensor(lengths)


@dataclass(frozen=True)
class Loader(AbsIterFactory):
    """Every random choice follows from the seed, the epoch and the clip, so a resumed run draws the same.

    Its workers are threads: reading and decompressing release the GIL, and a batch of 100 MB need not be
    copied between processes.
    """

    examples: Sequence[Example]
    plan: EpochPlan
    train: bool
    preprocess: Callable[[str, dict[str, Any]], dict[str, Any]]
    collate: Callable[[Sequence[Item]], Batch]
    seed: int = 0
    rank: int = 0
    workers: int = 1
    gpu: int | None = None  # for which batches are pinned

    def build_iter(self, epoch: int, shuffle: bool | None = None) -> Iterator[Batch]:
        plan = self.plan
        if self.train:
            batches = plan.batches(len(self.examples), self.seed, epoch, self.rank)
        else:
            batches = validation_batches(len(self.examples), plan.batch_size, plan.devices, self.rank)
        return self._read_ahead(batches, epoch)

    def _read_ahead(self, batches: list[np.ndarray], epoch: int) -> Iterator[Batch]:
        ready: deque[Future[Batch]] = deque()
        with ThreadPoolExecutor(max(1, self.workers)) as pool:
            for indices in batches:
                ready.append(pool.submit(self._read, indices, epoch))
                if len(ready) > self.workers:
                    yield ready.popleft().result()
            while ready:
                yield ready.popleft().result()

    def _read(self, indices: np.ndarray, epoch: int) -> Batch:
        items = []
        for index in indices:
            example = self.examples[index]
            rng = np.random.default_rng([self.seed, epoch, index, 1]) if self.train else None
            items.append((example.id, self.preprocess(example.id, example.read(rng))))
        ids, batch = self.collate(items)
        if self.gpu is None:
            return ids, batch
        with torch.cuda.device(self.gpu):  # a new thread would start a context on the first GPU
            return ids, {key: own.pin_memory() if torch.is_tensor(own) else own for key, own in batch.items()}
