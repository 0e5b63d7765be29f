"""Whether an output is current: a digest of the settings and inputs that made it, written last."""

import hashlib
import json
import os
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from espnet2_aac.errors import AacError
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.formats import Record
from espnet2_aac.fileio.lock import locked

_FILE = "fingerprint.json"
_ENCODER = json.JSONEncoder(sort_keys=True, default=lambda v: str(v) if isinstance(v, Path) else asdict(v))


def digest(*values: Any) -> str:
    """A short hash of JSON values and dataclasses."""
    return hashlib.sha256(_ENCODER.encode(values).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def signature(value: Any) -> Any:
    """`value`, with sizes and times beside each string in it that names a local file or folder."""
    if isinstance(value, dict):
        return {key: signature(item) for key, item in value.items()}
    if not names_local_path(value):
        return value
    path = Path(value).expanduser()
    files = [file for file in sorted(path.rglob("*")) if file.is_file()] if path.is_dir() else [path]
    return [str(value), *((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files))]


def names_local_path(value: Any) -> bool:
    """A bare word counts only as a file, so that a setting such as `data` is not taken for the folder."""
    if not isinstance(value, str | Path) or not value:
        return False
    path = os.path.expanduser(value)  # os.path, unlike Path, takes any text, such as a long prompt
    return os.path.exists(path) if "/" in path else os.path.isfile(path) or os.path.isfile(f"{path}/config.json")


@dataclass(frozen=True)
class Fingerprint:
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
    """A file's bytes, checked against the digest that its folder's fingerprint has of it, if any."""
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
    """A damaged fingerprint vouches for nothing."""
    record = formats.load_if_whole("fingerprint", folder / _FILE) or {}
    return {key: record[key] if isinstance(record.get(key), dict) else {} for key in ("steps", "files")}
