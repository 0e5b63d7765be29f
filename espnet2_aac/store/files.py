"""Reading a stored model's files from its folder or its zip, which may hold the members of an ensemble."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

from espnet2_aac.errors import AacError, first_line
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.fingerprint import read_unchanged
from espnet2_aac.store.card import WAY_OUT
from espnet2_aac.store.members import MAX_MEMBERS
from espnet2_aac.validation import build, settings

type Read = Callable[[str], tuple[bytes, object]]  # a file of the model, and how messages name it

ENSEMBLE_FILE = "ensemble.json"
_MAX_UNPACKED_BYTES = 50 * 10**9


@settings
class EnsembleIndex:
    members: Annotated[list[dict[str, str]], Field(min_length=2, max_length=MAX_MEMBERS)]  # file to name in the zip


def readers(path: Path) -> list[Read]:
    """One for each member. `path` is a zip, or a file of weights in a folder."""
    if path.suffix in (".pth", ".safetensors"):
        return [partial(_from_folder, path.parent)]
    with _opened(path) as archive:
        if ENSEMBLE_FILE not in archive.namelist():
            return [partial(_from_zip, path, {})]
    record = formats.check_version("ensemble", formats.parse_json(*_from_zip(path, {}, ENSEMBLE_FILE)), path)
    return [partial(_from_zip, path, names) for names in build(EnsembleIndex, record, str(path)).members]


def _from_folder(folder: Path, name: str) -> tuple[bytes, object]:
    return read_unchanged(folder / name, WAY_OUT), folder / name


def _from_zip(path: Path, names: Mapping[str, str], name: str) -> tuple[bytes, object]:
    with _opened(path) as archive:
        entry = archive.getinfo(name := names.get(name, name))
        if entry.flag_bits & 1:
            raise AacError(f"{path}: {name} is encrypted; give the zip as stage 13 wrote it")
        if entry.file_size > min(_MAX_UNPACKED_BYTES, 10**8 + 10 * entry.compress_size):
            raise AacError(f"{path}: {name} would unpack to {entry.file_size} bytes, too many")
        return archive.read(entry), path


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, ValueError, OSError, NotImplementedError) as error:
        if isinstance(error, PermissionError):
            raise
        raise AacError(
            f"{path}: damaged, or not a packed model ({first_line(error)}). Copy it again, or pack it again by stage 13"
        ) from error
