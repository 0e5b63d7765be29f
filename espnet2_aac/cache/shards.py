"""An output with a record for each clip, which jobs make in shards.

A record carries a digest of its own clip's inputs, and stays in the shard that it was made in. So results do not
depend on the number of jobs, and adding, removing or changing a clip leaves every other one where it is.
"""

import itertools
import math
import os
import shutil
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Protocol

from espnet2_aac.cache.keys import digest
from espnet2_aac.cache.results import Piece, Result
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import write_text
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError, NotMadeYet

_SMALLEST, _LARGEST, _WANTED_COUNT = 8, 128, 8


class Identified(Protocol):
    @property
    def id(self) -> str: ...


class ShardedResult[Item: Identified](Result):
    stage: int  # that makes it, for messages
    fields: frozenset[str]  # that each record has
    payload_suffix: str | None = None  # of a file or folder that a shard has beside its records
    keeps_other_shards = False  # those of other settings, which another experiment may be reading

    def __init__(self, folder: Path, pool: Path | None = None) -> None:
        """The shards lie below `pool`, which several dumps may share."""
        self._folder, self.pool = folder, pool or folder

    @abstractmethod
    def list_items(self) -> Iterable[Item]:
        """In the order in which they are grouped."""

    @abstractmethod
    def identify(self, items: Sequence[Item]) -> object:
        """All that the result for these items depends on."""

    @abstractmethod
    def compute(self, items: Sequence[Item], payload: Path, device: str) -> list[Record]: ...

    @abstractmethod
    def tables(self) -> dict[str, str]:
        """The text of each file that lists the finished dump for other tools. We read the shards."""

    def identities(self, items: Sequence[Item]) -> list[object]:
        """Those under which a stored result serves, the best first."""
        return [self.identify(items)]

    def is_wanted(self, item: Item) -> bool:
        return True

    def as_in_version_1(self, item: Item) -> Item:
        """The item that a shard of version 1 was made from."""
        return item

    def trusts_version_1(self, item: Item, record: Record) -> bool:
        return self.as_in_version_1(item) == item

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def lock(self) -> Path:
        return self.pool / f".{self.name}.lock"

    @cached_property
    def items(self) -> dict[str, Item]:
        return {item.id: item for item in self.list_items()}

    @cached_property
    def records(self) -> dict[str, Record]:
        """Those that serve, by id. Each names its `shard`."""
        keys = {key: [digest(one) for one in self.identities([item])] for key, item in self.items.items()}
        found = []
        for name, records in self.shards.items():
            if "key" in records[0]:
                found += [(keys[r["id"]].index(r["key"]), r) for r in records if r["key"] in keys.get(r["id"], ())]
            elif (rank := self.rank_of_version_1(name)) is not None:
                found += [(rank, r) for r in records if self.trusts_version_1(self.items[r["id"]], r)]
        return {record["id"]: record for _, record in sorted(found, key=lambda pair: -pair[0])}

    @cached_property
    def shards(self) -> dict[str, list[Record]]:
        """Every whole one, by name. A damaged one counts as missing."""
        shards = {}
        for path in sorted((self.pool / "shards").glob("*.jsonl")):
            try:
                records = [record | {"shard": path.stem} for record in formats.load_lines("shard", path)]
            except (formats.Damaged, FileNotFoundError):
                continue
            has_payload = self.payload_suffix is None or self._payload(path.stem).exists()
            if records and has_payload and all(self.fields <= record.keys() for record in records):
                shards[path.stem] = records
        return shards

    def rank_of_version_1(self, name: str) -> int | None:
        """Its records have no digest of their own. The shard's name is that of all its items together."""
        ids = [record["id"] for record in self.shards[name]]
        if not all(key in self.items for key in ids):
            return None
        names = [digest(one) for one in self.identities([self.as_in_version_1(self.items[key]) for key in ids])]
        return names.index(name) if name in names else None

    @cached_property
    def missing(self) -> list[Item]:
        return [item for key, item in self.items.items() if key not in self.records and self.is_wanted(item)]

    def require(self) -> dict[str, Record]:
        if self.missing:
            raise NotMadeYet(f"{self.folder}: missing, or made with other settings or data", self.stage)
        return self.records

    def is_current(self) -> bool:
        return not self.missing and all(_holds(self.folder / name, text) for name, text in self.tables().items())

    def begin(self) -> list[Piece]:
        return [[item.id for item in group] for group in self.grouped(self.missing)]

    def grouped(self, items: Iterable[Item]) -> Iterator[tuple[Item, ...]]:
        return itertools.batched(items, min(_LARGEST, max(_SMALLEST, math.ceil(len(self.items) / _WANTED_COUNT))))

    def make(self, piece: Piece, device: str) -> None:
        items = [self.items[key] for key in piece]
        keys = [digest(self.identify([item])) for item in items]
        records = self.compute(items, self._payload(name := digest(keys)), device)
        self.save_shard(name, [record | {"key": key} for record, key in zip(records, keys, strict=True)])

    def finish(self) -> None:
        used = {record["shard"] for record in self.require().values()}
        for name, text in self.tables().items():
            write_text(self.folder / name, text)
        for path in () if self.keeps_other_shards else (self.pool / "shards").iterdir():
            if path.name.lstrip(".").partition(".")[0] not in used:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def save_shard(self, name: str, records: Iterable[Record]) -> None:
        without_name = ({key: value for key, value in record.items() if key != "shard"} for record in records)
        formats.save_lines("shard", self.shard_file(name), without_name)

    def shard_file(self, name: str) -> Path:
        return self.pool / "shards" / f"{name}.jsonl"

    def _payload(self, name: str) -> Path:
        return self.pool / "shards" / f"{name}{self.payload_suffix or ''}"


@contextmanager
def discarding_if_damaged(shard_file: Path, stage: int) -> Iterator[None]:
    """Around a read of a shard's payload. Without its records the shard counts as missing, and is made again."""
    try:
        yield
    except AacError as error:
        shard_file.unlink(missing_ok=True)
        raise AacError(f"{error}. Run again from stage {stage}, which makes that part of the dump anew") from error


def _holds(path: Path, text: str) -> bool:
    return os.path.isfile(path) and path.read_bytes() == text.encode()
