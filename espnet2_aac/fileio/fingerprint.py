"""Whether an output is current: a digest of the settings and inputs that made it, written last."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from espnet2_aac.fileio import formats

_FILE = "fingerprint.json"


def digest(*values: Any) -> str:
    """A short hash of JSON values and dataclasses."""
    text = json.dumps(values, sort_keys=True, default=lambda v: str(v) if isinstance(v, Path) else asdict(v))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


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

    def is_current(self) -> bool:
        written = self._read().get(self.step) == self.value
        return written and all((self.folder / name).exists() for name in self.outputs)

    def clear(self) -> None:
        """Call before overwriting outputs, so that a crash cannot leave them under the old value."""
        steps = self._read()
        if steps.pop(self.step, None):
            formats.save("fingerprint", self.folder / _FILE, {"steps": steps})

    def write(self) -> None:
        formats.save("fingerprint", self.folder / _FILE, {"steps": self._read() | {self.step: self.value}})

    def _read(self) -> dict[str, str]:
        path = self.folder / _FILE
        return formats.load("fingerprint", path)["steps"] if path.exists() else {}
