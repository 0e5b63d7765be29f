"""Stores an LLM's replies as they arrive, so that none has to be paid for twice."""

import fcntl
import json
import os
import threading
from pathlib import Path
from typing import BinaryIO, Self

from espnet2_aac.data import formats
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError

_RECORD_START = b'{"version": '


class Journal:
    """The three files of a run's replies: accepted, rejected, and arrived but not yet judged.

    Creating a journal only reads them. Inside `with`, it holds their locks and may append to them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rejected_path = path.with_suffix(".rejected.jsonl")
        self._arrived_path = path.with_suffix(".arrived.jsonl")
        self._streams: dict[Path, BinaryIO] = {}
        self._lock = threading.Lock()
        self._load()

    def __enter__(self) -> Self:
        """Lock the files against other runs, drop a record that a kill cut short, and read them again."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for path in self.path, self.rejected_path, self._arrived_path:
            stream = self._streams[path] = path.open("ab")
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise AacError(f"{path}: another run is writing to it") from None
            whole = _without_torn_line(path.read_bytes())
            stream.truncate(len(whole))
            if whole and not whole.endswith(b"\n"):
                stream.write(b"\n")
        self._load()
        return self

    def __exit__(self, *_: object) -> None:
        """Close the files, and delete that of unjudged replies if all were judged."""
        if not self.unjudged:
            self._arrived_path.unlink()
        for stream in self._streams.values():
            stream.close()

    def arrived(self, record: Record) -> None:
        """Store a reply that has not been judged yet."""
        with self._lock:
            self.unjudged[record["id"]] = record
            self._append(self._arrived_path, record)

    def judged(self, record: Record, caption: str, reason: str | None) -> None:
        """Store a reply as accepted with this caption, or as rejected if there is a reason."""
        with self._lock:
            if reason is None:
                self.accepted.append({"id": record["id"], "caption": caption} | record)
                self._append(self.path, self.accepted[-1])
            else:
                self.rejected.append({"id": record["id"], "reason": reason} | record)
                self._append(self.rejected_path, self.rejected[-1])
            del self.unjudged[record["id"]]

    def _load(self) -> None:
        """Read the three files."""
        self.accepted, self.rejected = _read_records(self.path), _read_records(self.rejected_path)
        judged = {record["id"] for record in self.accepted + self.rejected}
        self.unjudged = {r["id"]: r for r in _read_records(self._arrived_path) if r["id"] not in judged}

    def _append(self, path: Path, record: Record) -> None:
        """Append a record to one of the files, and wait until it is on the disk."""
        stream = self._streams[path]
        stream.write(formats.to_line("mixups", record).encode())
        stream.flush()
        os.fsync(stream.fileno())


def _without_torn_line(data: bytes) -> bytes:
    """Drop the unfinished record that a killed run may have left at the end of a file. Any other text stays."""
    last = data.rpartition(b"\n")[2]
    try:
        json.loads(last)
    except ValueError:
        written = last.rstrip(b"\0")  # after a power cut, a file may end in zeros
        if written[: len(_RECORD_START)] == _RECORD_START[: len(written)]:
            return data.removesuffix(last)
    return data


def _read_records(path: Path) -> list[Record]:
    """Read a file of replies, and refuse any other file before something could be cut from it or added to it."""
    records = []
    for number, line in enumerate(_without_torn_line(path.read_bytes() if path.exists() else b"").split(b"\n"), 1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                records.append(formats.check_version("mixups", formats.parse_json(line, where), where))
                if not records[-1].keys() >= {"id", "clips", "settings", "usage"}:
                    raise formats.Damaged(where)
            except formats.Damaged as error:
                raise AacError(
                    f"{where}: not a file of mix-ups from an LLM, or damaged; name another output"
                ) from error
    return records
