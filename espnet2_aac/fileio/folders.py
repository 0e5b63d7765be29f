"""The audio files under a folder."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from espnet2_aac.fileio.containers import SUFFIXES

logger = logging.getLogger(__name__)


def search_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files with a suffix of audio, and the others. Both are in a fixed order, and lack macOS's `._*` files."""
    audio, others = list[Path](), list[Path]()
    for path in _files(folder):
        (audio if path.name.lower().endswith(SUFFIXES) else others).append(path)
    return audio, others


def audio_files(folder: Path) -> list[Path]:
    return search_folder(folder)[0]


def _files(folder: Path) -> Iterator[Path]:
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=_mention, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if os.path.realpath(Path(parent, name)) not in visited)
        base = Path(parent)
        yield from (base / name for name in sorted(names) if not name.startswith("._"))


def _mention(error: OSError) -> None:
    logger.warning("%s: passed over, since it cannot be listed (%s)", error.filename, error.strerror)
