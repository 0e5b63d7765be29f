"""The files in which paid replies are kept: accepted, rejected, and not yet judged."""

import fcntl
import os
import threading
from pathlib import Path
from typing import BinaryIO, Self

from espnet2_aac.data import formats
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError


class Journal:
    """A reply is appended to `*.arrived.jsonl` the moment it arrives, and to one of the other two once judged.

    Creating a journal only reads. Writing happens inside `with`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rejected_path = path.with_suffix(".rejected.jsonl")
        self._arrived_path = path.with_suffix(".arrived.jsonl")
        self._streams: dict[Path, BinaryIO] = {}
        self._lock = threading.Lock()
        self._load()

    def __enter__(self) -> Self:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for path in self.path, self.rejected_path, self._arrived_path:
            stream = self._streams[path] = path.open("ab")
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise AacError(f"{path}: another run is writing to it") from None
            stream.truncate(path.read_bytes().rfind(b"\n") + 1)  # a kill may have left half a line
        self._load()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.unjudged:
            self._arrived_path.unlink()
        for stream in self._streams.values():
            stream.close()

    def arrived(self, record: Record) -> None:
        with self._lock:
            self.unjudged[record["id"]] = record
            self._append(self._arrived_path, record)

    def judged(self, record: Record, caption: str, reason: str | None) -> None:
        with self._lock:
            if reason is None:
                self.accepted.append({"id": record["id"], "caption": caption} | record)
                self._append(self.path, self.accepted[-1])
            else:
                self.rejected.append({"id": record["id"], "reason": reason} | record)
                self._append(self.rejected_path, self.rejected[-1])
            del self.unjudged[record["id"]]

    def _load(self) -> None:
        self.accepted, self.rejected = _whole_lines(self.path), _whole_lines(self.rejected_path)
        judged = {record["id"] for record in self.accepted + self.rejected}
        self.unjudged = {r["id"]: r for r in _whole_lines(self._arrived_path) if r["id"] not in judged}

    def _append(self, path: Path, record: Record) -> None:
        stream = self._streams[path]
        stream.write(formats.to_line("mixups", record).encode())
        stream.flush()
        os.fsync(stream.fileno())


def _whole_lines(path: Path) -> list[Record]:
    """Refuses a file that is not ours, before anything could be cut from it."""
    if not path.exists():
        return []
    *lines, rest = path.read_bytes().split(b"\n")
    if rest.strip(b"\0") and not rest.startswith(b"{"):
        raise AacError(f"{path}: not a file of mix-ups; name another output file")
    places = ((line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip())
    return [formats.check_version("mixups", formats.parse_json(line, where), where) for line, where in places]
