"""Records which key a step's files were made under, and their checksums, in the folder's `fingerprint.json`.

A stamp is written after the files, so a result that a crash has cut short never counts as current.
"""

import hashlib
import itertools
import logging
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.cache.keys import file_digest
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import locked
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError

logger = logging.getLogger(__name__)

STAMP_FILE = "fingerprint.json"


@dataclass(frozen=True)
class Stamp:
    """The stamp that one step wants to find in a folder.

    Attributes:
        folder: holds the files and the stamp.
        step: tells this stamp from those of other steps in the same folder.
        key: a digest of the settings and inputs that decide the files.
        files: the names of the files or folders that the step writes.
        optional: the names of files that it writes only sometimes.
        unhashed: the names of large files that must exist, and whose readers check them.
    """

    folder: Path
    step: str
    key: str
    files: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    unhashed: tuple[str, ...] = ()

    def stored_key(self) -> str | None:
        """Return the key under which the step last finished in this folder, if it has."""
        return _read(self.folder)["steps"].get(self.step)

    def matches(self) -> bool:
        """Tell whether the files were made under this key and all exist, even if some were changed since."""
        names = *self.files, *self.unhashed, *self._checksums()
        return self.stored_key() == self.key and all((self.folder / name).exists() for name in names)

    def changed_files(self) -> list[Path]:
        """List the files that exist and are not as the step wrote them."""
        stored = self._checksums()
        return [self.folder / name for name, actual in self._hash_files().items() if actual != stored.get(name)]

    def is_current(self) -> bool:
        """Tell whether the files were made under this key, and are as they were written."""
        return self.matches() and not self.changed_files()

    def keep_changed_files(self) -> None:
        """Rename each changed file to a free name that ends in `.changed`, since a person may have edited it."""
        for path in self.changed_files():
            names = (f"{path.name}.{n}.changed" if n > 1 else f"{path.name}.changed" for n in itertools.count(1))
            kept = path.rename(next(free for free in map(path.with_name, names) if not free.exists()))
            logger.warning("%s may have been edited, so it is kept as %s and made again", path, kept.name)

    def clear(self) -> None:
        """Withdraw the key before files are overwritten, so that a crash cannot leave new files under an old key."""
        if self.stored_key() is not None:
            self._store(None, self._checksums())

    def write(self) -> None:
        """Store the key, and the checksums of the files as they are now."""
        self._store(self.key, self._hash_files())

    @contextmanager
    def rewriting(self, keep_changed: bool = True) -> Iterator[None]:
        """Surround the writing of the files: keep changed ones and clear the stamp first, and write it last."""
        if keep_changed:
            self.keep_changed_files()
        self.clear()
        yield
        self.write()

    def _hash_files(self) -> dict[str, str]:
        """Compute the checksum of each of the step's files that exists, by name."""
        paths = {name: self.folder / name for name in (*self.files, *self.optional)}
        return {name: file_digest(path) for name, path in paths.items() if path.is_file()}

    def _checksums(self) -> dict[str, str]:
        """Return the checksums that were stored when the step last finished, by file name."""
        return _read(self.folder)["files"].get(self.step, {})

    def _store(self, key: str | None, checksums: dict[str, str]) -> None:
        """Write this step's key and checksums into the folder's `fingerprint.json`, and keep other steps' stamps."""
        with locked([self.folder / ".fingerprint.lock"], quiet=True):  # other runs write other steps' stamps
            record = _read(self.folder)
            record["steps"][self.step], record["files"][self.step] = key, checksums
            formats.save("fingerprint", self.folder / STAMP_FILE, record)


def read_unchanged(path: Path, way_out: str) -> bytes:
    """Return a file's bytes, or raise with the advice `way_out` if they are stamped and match no stamp."""
    data, record = path.read_bytes(), _read(path.parent)
    stamps = [files for step, files in record["files"].items() if record["steps"].get(step) is not None]
    checksums = {files[path.name] for files in stamps if path.name in files}
    if checksums and hashlib.sha256(data).hexdigest()[:16] not in checksums:
        raise AacError(f"{path}: damaged: it has changed since it was written. {way_out}")
    return data


def is_whole_zip(path: Path) -> bool:
    """Tell whether a zip's members match their checksums. PyTorch saves zips, but does not check them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a damaged file can raise nearly anything
        return False


def _read(folder: Path) -> Record:
    """Read a folder's stamps. A damaged file counts as holding none."""
    record = formats.load_if_whole("fingerprint", folder / STAMP_FILE) or {}
    return {key: record[key] if isinstance(record.get(key), dict) else {} for key in ("steps", "files")}
