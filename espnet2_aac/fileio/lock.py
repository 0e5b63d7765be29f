"""Locks between runs. They are `flock`'s, so they end with the last process that holds them, however it ends."""

import fcntl
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

logger = logging.getLogger(__name__)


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
