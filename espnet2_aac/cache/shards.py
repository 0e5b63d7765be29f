"""Defines a result that has a record for each clip or caption, and that jobs make in shards.

A record carries the key of its own item, and stays in the shard that it was made in. So results do not depend on the
number of jobs, and adding, removing or changing an item leaves every other one where it is. No shard is ever deleted
for being unused, since another experiment may be using it.
"""

import itertools
import math
import os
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
from espnet2_aac.errors import AacError

_SMALLEST_SHARD, _LARGEST_SHARD, _WANTED_SHARDS = 8, 128, 8


class Identified(Protocol):
    """Anything that has an id, such as a clip."""

    @property
    def id(self) -> str:
        """The item's id, which is unique within its result."""


class ShardedResult[Item: Identified](Result):
    """A result with a record for each item. A subclass lists the items, identifies them and computes their records.

    Args:
        folder: gets the tables that list the finished result.
        pool: holds the shards, if several results share them. By default it is `folder`.
    """

    fields: frozenset[str]  # the fields that each record has
    payload_suffix: str | None = None  # of the file or folder that a shard has beside its records

    def __init__(self, folder: Path, pool: Path | None = None) -> None:
        self._folder, self.pool = folder, pool or folder

    @abstractmethod
    def list_items(self) -> Iterable[Item]:
        """List the items, in the order in which they are grouped into shards."""

    @abstractmethod
    def identify(self, items: Sequence[Item]) -> object:
        """Return all that the records of these items depend on. Its digest for one item is that item's key."""

    @abstractmethod
    def compute(self, items: Sequence[Item], payload: Path, device: str) -> list[Record]:
        """Return a record for each item, and write what is too large for a record to `payload`."""

    def tables(self) -> dict[str, str]:
        """Return the text of each file that lists the finished result for other tools. We read only the shards."""
        return {}

    def identities(self, items: Sequence[Item]) -> list[object]:
        """List every identity under which a stored record is good enough, the best first."""
        return [self.identify(items)]

    def is_wanted(self, item: Item) -> bool:
        """Tell whether this item has to be made."""
        return True

    @property
    def shard_size(self) -> int:
        """The number of items in a new shard."""
        return min(_LARGEST_SHARD, max(_SMALLEST_SHARD, math.ceil(len(self.items) / _WANTED_SHARDS)))

    @property
    def folder(self) -> Path:
        """The folder that gets the tables which list the result."""
        return self._folder

    @property
    def lock(self) -> Path:
        """The file that a run locks while it adds shards to the pool."""
        return self.pool / f".{self.name}.lock"

    @cached_property
    def items(self) -> dict[str, Item]:
        """The items, by id."""
        return {item.id: item for item in self.list_items()}

    @cached_property
    def shards(self) -> dict[str, list[Record]]:
        """The records of every whole shard in the pool, by the shard's name."""
        found = {path.stem: self.read_shard(path) for path in sorted((self.pool / "shards").glob("*.jsonl"))}
        return {name: records for name, records in found.items() if records}

    @cached_property
    def shard_files(self) -> dict[str, Path]:
        """The path of each whole shard's records, by the shard's name. Many thousand clips share these objects."""
        return {name: self.shard_file(name) for name in self.shards}

    @cached_property
    def records(self) -> dict[str, Record]:
        """The stored records whose keys are wanted, by id. Each names its `shard`."""
        keys = {key: [digest(one) for one in self.identities([item])] for key, item in self.items.items()}
        usable = [r for records in self.shards.values() for r in records if r["key"] in keys.get(r["id"], ())]
        usable.sort(key=lambda record: -keys[record["id"]].index(record["key"]))  # so that the best one stays
        return {record["id"]: record for record in usable}

    @cached_property
    def missing(self) -> list[Item]:
        """The items that have yet to be made."""
        return [item for key, item in self.items.items() if key not in self.records and self.is_wanted(item)]

    def require(self) -> dict[str, Record]:
        """Return the records by id, or raise if any is missing."""
        if self.missing:
            raise self._not_made_yet()
        return self.records

    def is_current(self) -> bool:
        """Tell whether every wanted item has a record, and the tables list exactly those."""
        return not self.missing and all(_holds(self.folder / name, text) for name, text in self.tables().items())

    def begin(self) -> list[Piece]:
        """Group the ids of the missing items into shards."""
        return [[item.id for item in group] for group in itertools.batched(self.missing, self.shard_size)]

    def make(self, piece: Piece, device: str) -> None:
        """Compute the records of these ids, and store them as a shard that is named after their keys."""
        items = [self.items[key] for key in piece]
        keys = [digest(self.identify([item])) for item in items]
        name = digest(keys)
        records = self.compute(items, self.payload(name), device)
        self.save_shard(name, [record | {"key": key} for record, key in zip(records, keys, strict=True)])

    def finish(self) -> None:
        """Check that no item is missing, and write the tables."""
        self.require()
        for name, text in self.tables().items():
            write_text(self.folder / name, text)

    def read_shard(self, path: Path) -> list[Record]:
        """Return a shard's records, or none if it is damaged or has lost its payload."""
        try:
            records = [record | {"shard": path.stem} for record in formats.load_lines("shard", path)]
        except (formats.Damaged, FileNotFoundError):
            return []
        has_payload = self.payload_suffix is None or self.payload(path.stem).exists()
        return records if has_payload and all("key" in r and self.fields <= r.keys() for r in records) else []

    def save_shard(self, name: str, records: Iterable[Record]) -> None:
        """Write a shard's records, which makes it count as made."""
        without_name = ({key: value for key, value in record.items() if key != "shard"} for record in records)
        formats.save_lines("shard", self.shard_file(name), without_name)

    def shard_file(self, name: str) -> Path:
        """Return the path of a shard's records."""
        return self.pool / "shards" / f"{name}.jsonl"

    def payload(self, name: str) -> Path:
        """Return the path of the file or folder that a shard has beside its records."""
        return self.pool / "shards" / f"{name}{self.payload_suffix or ''}"


@contextmanager
def discarding_if_damaged(shard_file: Path, stage: int) -> Iterator[None]:
    """Delete a shard's records if reading its payload fails, so that the next run makes the shard again."""
    try:
        yield
    except AacError as error:
        shard_file.unlink(missing_ok=True)
        raise AacError(f"{error}. Run again from stage {stage}, which makes that part of the dump anew") from error


def _holds(path: Path, text: str) -> bool:
    """Tell whether a file exists and holds exactly this text."""
    return os.path.isfile(path) and path.read_bytes() == text.encode()
