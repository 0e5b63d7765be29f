"""Caches small results that each fit in one file, such as a window's embedding or a scorer's values.

Such a file holds its own key and checksum, so it needs no stamp and no lock. A damaged one counts as missing.
"""

import gzip
import logging
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from espnet2_aac.cache.keys import digest, file_digest
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import write_bytes
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError

_warn_once = cache(logging.getLogger(__name__).warning)


def user_cache(name: str) -> Path:
    """Return the folder for cached results that belong to no work folder. It may be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "espnet2_aac", name)


def cached_record(
    kind: str, path: Path, key: str, compute: Callable[[], Record], others: Sequence[Path] = ()
) -> Record:
    """Return the record that `path` or one of the `others` holds under `key`, or else compute it and store it."""
    for stored in (formats.load_if_whole(kind, place) for place in (path, *others) if os.path.isfile(place)):
        if stored and stored["key"] == key:
            return stored
    record = {"key": key, **compute()}
    with _tolerating_read_only(path.parent):
        formats.save_lines(kind, path, [record])
    return record


def read_cached_bytes(folder: Path, key: str, suffix: str) -> bytes:
    """Return the bytes that `write_cached_bytes` stored under `key`, or none if they are missing or damaged."""
    try:
        return gzip.decompress((folder / f"{key}{suffix}.gz").read_bytes())
    except (OSError, EOFError, zlib.error):
        return b""


def write_cached_bytes(folder: Path, key: str, suffix: str, data: bytes) -> None:
    """Store `data` under `key`, compressed and with gzip's checksum."""
    with _tolerating_read_only(folder):
        write_bytes(folder / f"{key}{suffix}.gz", gzip.compress(data, compresslevel=1))


def require_replaceable(path: Path) -> None:
    """Refuse to go on if writing `path` would destroy a file that `write_output` did not write, or that was edited."""
    if not os.path.isfile(path) or not path.stat().st_size:
        return
    if read_cached_bytes(user_cache("written"), digest(path.resolve()), "") != file_digest(path).encode():
        raise AacError(
            f"{path}: the file exists, and this command did not write it as it is now. "
            "Move or delete it, or choose another name"
        )


def write_output(path: Path, data: bytes) -> None:
    """Write a file that the user named, and remember its digest so that a later command may replace it.

    Raises:
        AacError: if the file exists with other content that we did not write.
    """
    if path.exists() and not path.is_file():  # a pipe or a device, which a rename would replace
        path.write_bytes(data)
        return
    if not (os.path.isfile(path) and path.read_bytes() == data):
        require_replaceable(path)
    write_bytes(path.resolve(), data)  # a link stays a link
    write_cached_bytes(user_cache("written"), digest(path.resolve()), "", file_digest(path).encode())


@contextmanager
def _tolerating_read_only(folder: Path) -> Iterator[None]:
    """Go on when a result cannot be cached, which costs only the time to compute it again."""
    try:
        yield
    except OSError as error:
        advice = ". Set XDG_CACHE_HOME to a folder that you can write" if folder.is_relative_to(user_cache("")) else ""
        _warn_once(f"{folder} cannot be written ({error.strerror}), so the next run computes its results again{advice}")
