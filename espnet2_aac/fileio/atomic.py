"""Writes that either happen whole or not at all, whenever the process dies."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


def _scratch(path: Path) -> Path:
    # A fixed name, so that the next attempt reuses what a killed one left behind.
    return path.with_name(f".{path.name}.part")


@contextmanager
def atomic_open(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch(path)
    try:
        with scratch.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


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
