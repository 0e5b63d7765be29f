"""Writes files whole or not at all, whenever the process dies, and locks them against other runs.

The locks are `flock`'s, so each ends with the last process that holds it.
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


@contextmanager
def atomic_open(path: Path) -> Iterator[BinaryIO]:
    """Open a binary stream whose content replaces `path` only when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch(path)
    try:
        with _open_alone(scratch) as stream:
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


def write_bytes(path: Path, data: bytes) -> None:
    """Write a file atomically. One that already holds `data` is left alone and keeps its modification time."""
    if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
        return
    with atomic_open(path) as stream:
        stream.write(data)


def write_text(path: Path, text: str) -> None:
    """Write text atomically, as UTF-8."""
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    """Write indented JSON atomically."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def copy_file(source: Path, target: Path) -> None:
    """Copy a file's content atomically."""
    with source.open("rb") as reader, atomic_open(target) as writer:
        shutil.copyfileobj(reader, writer)


def link(path: Path, target: str) -> None:
    """Make `path` a symbolic link to `target` atomically, in place of whatever it was."""
    scratch = _scratch(path)
    scratch.unlink(missing_ok=True)
    scratch.symlink_to(target)
    scratch.replace(path)


@contextmanager
def locked(paths: Iterable[Path], quiet: bool = False) -> Iterator[list[int]]:
    """Hold a lock on each of these lock files, after waiting for other runs to release them.

    All runs take their locks in sorted order, so they cannot deadlock.

    Args:
        paths: The lock files, which are created if necessary and never deleted.
        quiet: Do not log that the run has to wait.

    Yields:
        The locks' file descriptors, which child processes may inherit.
    """
    with ExitStack() as held:
        descriptors = []
        for path in sorted({path.resolve() for path in paths}):
            path.parent.mkdir(parents=True, exist_ok=True)
            stream = held.enter_context(path.open("ab"))
            _lock(stream, path, quiet)
            descriptors.append(stream.fileno())
        yield descriptors


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Make other runs wait while this one makes `path`. Unlike `locked`, it leaves no lock file behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _open_alone(lock := path.with_name(f".{path.name}.lock"), quiet=False):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _scratch(path: Path) -> Path:
    """Return where `path` is written before its rename. The name is fixed, so a killed run's file gets reused."""
    return path.with_name(f".{path.name}.part")


def _open_alone(path: Path, quiet: bool = True) -> BinaryIO:
    """Open a file for writing and empty it, after waiting for any other run that has it open in this way."""
    while True:
        stream = open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb")  # noqa: SIM115
        with suppress(OSError):  # a file system without locks, where a single writer is still safe
            _lock(stream, path, quiet)
        with suppress(FileNotFoundError):  # whoever had the lock may have renamed or deleted the file
            if os.path.samestat(os.fstat(stream.fileno()), path.stat()):
                stream.truncate()
                return stream
        stream.close()


def _lock(stream: BinaryIO, path: Path, quiet: bool) -> None:
    """Wait for the lock on an open file, and log that it has to wait unless `quiet`."""
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not quiet:
            logger.info("Another run is making %s in %s; waiting for it.", path.stem.lstrip("."), path.parent)
        fcntl.flock(stream, fcntl.LOCK_EX)
