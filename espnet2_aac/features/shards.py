"""Work that is cut into shards before it is split into jobs.

A shard is named by a digest of its settings and inputs and is written atomically. So results do not depend
on the number of jobs, and a rerun computes only the shards that are missing.
"""

import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from espnet2_aac.errors import AacError
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.fingerprint import Fingerprint, digest
from espnet2_aac.fileio.formats import Record
from espnet2_aac.progress import progress

_SMALLEST, _LARGEST, _WANTED_COUNT = 8, 128, 8


class ShardedStep[Item](ABC):
    name: str  # its entry in the folder's fingerprint
    outputs: tuple[str, ...]  # what `merge` writes
    stage: str  # that runs it, for messages
    payload_suffix: str | None = None  # of a file or folder that a shard has beside its records
    keeps_other_shards = False  # those of other settings, which another experiment may come back to
    folder: Path

    @abstractmethod
    def items(self) -> Sequence[Item]:
        """In the order in which they are grouped."""

    @abstractmethod
    def identify(self, items: Sequence[Item]) -> object:
        """All that the result for these items depends on."""

    @abstractmethod
    def compute(self, items: Sequence[Item], payload: Path) -> list[Record]: ...

    @abstractmethod
    def merge(self, records: list[Record]) -> None: ...

    @cached_property
    def shards(self) -> dict[str, Sequence[Item]]:
        items = self.items()
        size = min(_LARGEST, max(_SMALLEST, math.ceil(len(items) / _WANTED_COUNT)))
        groups = [items[start : start + size] for start in range(0, len(items), size)]
        return {digest(self.identify(group)): group for group in groups}

    @cached_property
    def fingerprint(self) -> Fingerprint:
        # The merged tables hold absolute paths, so a moved folder is merged again.
        return Fingerprint(self.folder, self.name, digest(list(self.shards), self.folder.resolve()), self.outputs)

    def collect(self) -> int:
        """The number of missing shards. If there are none, the outputs are brought up to date."""
        missing = sum(not self.is_done(key) for key in self.shards)
        if not missing and not self.fingerprint.is_current():
            self.fingerprint.clear()
            self.merge([r for key in self.shards for r in formats.load_lines("shard", self._records(key))])
            for path in (self.folder / "shards").iterdir():
                if not self.keeps_other_shards and path.name.partition(".")[0] not in self.shards:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            self.fingerprint.write()
        return missing

    def require(self) -> None:
        if not self.fingerprint.is_current() and self.collect():
            raise AacError(f"{self.folder}: missing, or made with other settings or data. Run stage {self.stage} first")

    def is_done(self, key: str) -> bool:
        return self._records(key).exists() and (self.payload_suffix is None or self._payload(key).exists())

    def run_shard(self, key: str) -> None:
        formats.save_lines("shard", self._records(key), self.compute(self.shards[key], self._payload(key)))

    def _records(self, key: str) -> Path:
        return self.folder / "shards" / f"{key}.jsonl"

    def _payload(self, key: str) -> Path:
        return self.folder / "shards" / f"{key}{self.payload_suffix or ''}"


class BadClips(AacError):
    """Clips that cannot be used, a line each. The job goes on to find the others."""


def run_job(steps: Sequence[ShardedStep[Any]], job: int, jobs: int) -> None:
    """Compute the missing shards among every `jobs`-th, starting from number `job` (counted from 1)."""
    mine = [(step, key) for step in steps for key in step.shards][job - 1 :: jobs]
    todo = [(step, key) for step, key in mine if not step.is_done(key)]
    problems = []
    with progress(None, f"{steps[0].name} {job}/{jobs}", total=sum(len(s.shards[k]) for s, k in todo)) as bar:
        for step, key in todo:
            try:
                step.run_shard(key)
            except BadClips as error:
                problems.append(str(error))
            bar.update(len(step.shards[key]))
    if problems:
        raise AacError("\n".join(problems))
