"""Computes the keys of stored results: short digests of settings, files and the code of plug-ins."""

import hashlib
import inspect
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from espnet2_aac.registry import Registry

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


def code_digest(registry: Registry, name: str) -> str | None:
    """Return a digest of a plug-in's code, or None for a built-in component."""
    if name.lower() in registry.built_in:
        return None
    source = inspect.getsourcefile(registry.get_class(name))
    return file_digest(Path(source)) if source else None
