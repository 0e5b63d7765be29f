"""Whether an output is current: a digest of the settings and inputs that made it, written last."""

import hashlib
import zipfile
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.cache.keys import file_digest
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import locked
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError

_FILE = "fingerprint.json"


@dataclass(frozen=True)
class Stamp:
    """One step's entry in a folder's `fingerprint.json`."""

    folder: Path
    step: str
    value: str
    outputs: tuple[str, ...] = ()  # a step whose output was deleted is not current
    optional: tuple[str, ...] = ()  # outputs that need not be written
    former: tuple[str, ...] = ()  # what an entry of version 1 has in place of `value`

    def recorded(self) -> str | None:
        return _read(self.folder)["steps"].get(self.step)

    def matches(self) -> bool:
        """Whether these settings and inputs made the outputs, and all are there."""
        record = _read(self.folder)
        files = record["files"].get(self.step)
        accepted = (self.value, *self.former) if files is None else (self.value,)
        there = all((self.folder / name).exists() for name in (*self.outputs, *(files or ())))
        return record["steps"].get(self.step) in accepted and there

    def changed_files(self) -> list[Path]:
        """Version 1 has no digests, so of its files only a zip can tell."""
        files = _read(self.folder)["files"].get(self.step)
        if files is None:
            zips = [self.folder / name for name in self.outputs if name.endswith(".zip")]
            return [path for path in zips if path.exists() and not is_whole_zip(path)]
        paths = {self.folder / name: written for name, written in files.items()}
        return [path for path, written in paths.items() if path.exists() and file_digest(path) != written]

    def is_current(self) -> bool:
        return self.matches() and not self.changed_files()

    def clear(self) -> None:
        """Call before overwriting outputs, so that a crash cannot leave them under the old value."""
        if self.recorded() is not None:
            self._update({}, {})

    def write(self) -> None:
        names = [*self.outputs, *(name for name in self.optional if (self.folder / name).exists())]
        files = {name: file_digest(self.folder / name) for name in names if (self.folder / name).is_file()}
        self._update({self.step: self.value}, {self.step: files})

    def _update(self, steps: Record, files: Record) -> None:
        with locked([self.folder / ".fingerprint.lock"], quiet=True):  # other runs write other steps' entries
            record = _read(self.folder)
            for entries, own in (record["steps"], steps), (record["files"], files):
                entries.pop(self.step, None)
                entries.update(own)
            formats.save("fingerprint", self.folder / _FILE, record)


def read_unchanged(path: Path, way_out: str) -> bytes:
    """A file's bytes, checked against the digest that its folder's stamp has of it, if any."""
    data = path.read_bytes()
    for files in _read(path.parent)["files"].values():
        if path.name in files and files[path.name] != hashlib.sha256(data).hexdigest()[:16]:
            raise AacError(f"{path}: damaged: it has changed since it was written. {way_out}")
    return data


def is_whole_zip(path: Path) -> bool:
    """By its members' checksums. PyTorch's checkpoints are zips too, and it does not look at theirs."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a damaged file can raise nearly anything
        return False


def _read(folder: Path) -> Record:
    """A damaged stamp vouches for nothing."""
    record = formats.load_if_whole("fingerprint", folder / _FILE) or {}
    return {key: record[key] if isinstance(record.get(key), dict) else {} for key in ("steps", "files")}
