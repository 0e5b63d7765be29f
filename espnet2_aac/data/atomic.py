"""Writes that either happen whole or not at all, whenever the process dies.

Locks between runs. They are `flock`'s, so they end with the last process that holds them, however it ends.
"""

import errno
import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

logger = logging.getLogger(__name__)


def _scratch(path: Path) -> Path:
    # A fixed name, so that the next attempt reuses what a killed one left behind.
    return path.with_name(f".{path.name}.part")


@contextmanager
def atomic_open(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch(path)
    try:
        with _own(scratch) as stream:
            try:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            except BaseException:
                scratch.unlink(missing_ok=True)
                raise
            scratch.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            error.filename = str(path)
        raise


def _own(scratch: Path) -> BinaryIO:
    """Empty, and locked against another process that writes the same file."""
    while True:
        stream = open(os.open(scratch, os.O_WRONLY | os.O_CREAT, 0o666), "wb")  # noqa: SIM115
        with suppress(OSError):  # a file system without locks, where a single writer is still safe
            fcntl.flock(stream, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):  # whoever had the lock may have renamed it
            if os.path.samestat(os.fstat(stream.fileno()), scratch.stat()):
                stream.truncate()
                return stream
        stream.close()


def write_bytes(path: Path, data: bytes) -> None:
    """Leaves a file that already holds `data` untouched, with its modification time."""
    if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
        return
    with atomic_open(path) as stream:
        stream.write(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as reader, atomic_open(target) as writer:
        shutil.copyfileobj(reader, writer)


def link(path: Path, target: str) -> None:
    scratch = _scratch(path)
    scratch.unlink(missing_ok=True)
    scratch.symlink_to(target)
    scratch.replace(path)


@contextmanager
def locked(paths: Iterable[Path], quiet: bool = False) -> Iterator[list[int]]:
    """Yields the descriptors, for child processes to inherit. All runs take locks in one order, so none deadlocks."""
    with ExitStack() as held:
        descriptors = []
        for path in sorted({path.resolve() for path in paths}):
            path.parent.mkdir(parents=True, exist_ok=True)
            stream = held.enter_context(path.open("ab"))
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not quiet:
                    logger.info("Another run is making %s in %s; waiting for it.", path.stem.lstrip("."), path.parent)
                fcntl.flock(stream, fcntl.LOCK_EX)
            descriptors.append(stream.fileno())
        yield descriptors
