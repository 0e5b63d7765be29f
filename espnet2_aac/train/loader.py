"""Batches for ESPnet's trainer, read ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from espnet2.iterators.abs_iter_factory import AbsIterFactory

from espnet2_aac.train.batches import EpochPlan, validation_batches
from espnet2_aac.train.examples import Example
from espnet2_aac.train.preprocess import Batch, Item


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
