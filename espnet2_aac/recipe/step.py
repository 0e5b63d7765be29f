"""What `aac.sh` needs of a step: how much is left, and a way to do it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from espnet2_aac.errors import AacError
from espnet2_aac.features.shards import ShardedStep, run_job
from espnet2_aac.fileio.fingerprint import Fingerprint
from espnet2_aac.progress import LINE_VARIABLE


class Step(ABC):
    @abstractmethod
    def pending(self) -> int:
        """How many jobs could work on it; 0 if it is current. Quick, since it imports no model."""

    @abstractmethod
    def run(self, job: int = 1, jobs: int = 1) -> None: ...


@dataclass(frozen=True)
class Sharded(Step):
    """The same work on several sets, so that a job loads its model once."""

    parts: Sequence[ShardedStep[Any]]

    def pending(self) -> int:
        return sum(part.collect() for part in self.parts)

    def run(self, job: int = 1, jobs: int = 1) -> None:
        if self.parts:
            run_job(self.parts, job, jobs)


class Fingerprinted(Step):
    """One job, with an output and a fingerprint for each of its parts."""

    @abstractmethod
    def fingerprints(self) -> dict[str, Fingerprint]:
        """By the name of the part, such as a set."""

    @abstractmethod
    def make(self, part: str) -> None: ...

    def is_current(self, fingerprint: Fingerprint) -> bool:
        return fingerprint.is_current()

    def pending(self) -> int:
        return int(not all(map(self.is_current, self.fingerprints().values())))

    def run(self, job: int = 1, jobs: int = 1) -> None:
        for part, fingerprint in self.fingerprints().items():
            if not self.is_current(fingerprint):
                fingerprint.clear()
                self.make(part)
                fingerprint.write()


def job_device(on_gpu: bool, ngpu: int) -> str:
    """Parallel jobs on one machine take turns over its first `ngpu` GPUs."""
    if not on_gpu:
        return "cpu"
    import torch

    if not torch.cuda.is_available():
        raise AacError("PyTorch finds no GPU here. To use the CPU, give --ngpu 0 --gpu_inference false")
    return f"cuda:{int(os.environ.get(LINE_VARIABLE, 0)) % min(max(ngpu, 1), torch.cuda.device_count())}"
