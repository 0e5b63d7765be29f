"""Reading a stored model's files from its folder or its zip, which may hold the members of an ensemble.

From what a user names as a model to its file of weights, without loading anything.
"""

import hashlib
import logging
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

from espnet2_aac.cache.keys import digest, file_digest
from espnet2_aac.cache.stamps import read_unchanged
from espnet2_aac.config.model import RELEASE_FILES
from espnet2_aac.config.validation import build, settings
from espnet2_aac.data import formats
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.model_io.card import CARD_FILE, WAY_OUT, read_card
from espnet2_aac.model_io.trained import MAX_MEMBERS
from espnet2_aac.pretrained import Asset
from espnet2_aac.pretrained.hub import fetch, hub_asset
from espnet2_aac.pretrained.hub_layouts import Selection

_log_once = cache(logging.getLogger(__name__).info)

PACKED_FILE = "model.zip"
SUMMARY_FILE = "summary.json"  # the last file that a phase of training writes
_LATER_PHASES = ("reward", "finetune")


def _layout(files: Selection) -> None:
    files.need(PACKED_FILE, RELEASE_FILES)


def model_asset(source: str) -> Asset:
    return hub_asset(source, _layout)


def locate_model(source: str | Path) -> Path:
    """A zip, the weights in a training folder, or the release's `pytorch_model.bin`."""
    path = fetch(str(source), _layout)
    if path.is_file():
        if path.suffix == ".pth" and not (path.parent / CARD_FILE).is_file():
            raise AacError(f"{path}: a checkpoint needs the {CARD_FILE} of its training folder beside it")
        return path
    for folder in path, last_finished_phase(path) or path / "imported":
        if (folder / CARD_FILE).is_file():
            if not (weights := folder / read_card(folder).weights).is_file():
                raise AacError(f"{weights}: no such file; has training finished an epoch?")
            return weights
    if (path / PACKED_FILE).is_file():
        return path / PACKED_FILE
    if all((path / name).is_file() for name in RELEASE_FILES):
        return path / RELEASE_FILES[1]
    if unfinished := [path / name for name in _LATER_PHASES if (path / name / CARD_FILE).is_file()]:
        raise AacError(f"{source}: training has not finished. To use its best epoch so far, name {unfinished[0]}")
    raise AacError(
        f"{source}: holds no model: neither finetune/{CARD_FILE}, as after stage 9, "
        f"nor {PACKED_FILE}, as after stage 13, which an ensemble needs, "
        f"nor {' and '.join(RELEASE_FILES)}, as in the authors' release"
    )


type Read = Callable[[str], tuple[bytes, object]]  # a file of the model, and how messages name it

ENSEMBLE_FILE = "ensemble.json"
_MAX_UNPACKED_BYTES = 50 * 10**9


@settings
class EnsembleIndex:
    members: Annotated[list[dict[str, str]], Field(min_length=2, max_length=MAX_MEMBERS)]  # file to name in the zip


def last_finished_phase(experiment: Path) -> Path | None:
    """Return the folder of an experiment's reward phase if that has finished, or else that of its fine-tuning."""
    reward, finetune = (experiment / name for name in _LATER_PHASES)
    finished = next((folder for folder in (reward, finetune) if (folder / SUMMARY_FILE).is_file()), None)
    if finished == finetune and (reward / CARD_FILE).is_file():
        _log_once(f"{reward} has not finished, so the fine-tuned model is used")
    return finished


def weights_digest(source: str | Path) -> str:
    """Return a digest of a model's weights, which stays the same when the model is moved or packed again."""
    path = locate_model(source)
    if path.suffix in (".pth", ".safetensors") or path.name == RELEASE_FILES[1]:
        return file_digest(path)
    with _opened(path) as archive:
        names = sorted(name for name in archive.namelist() if Path(name).name not in (CARD_FILE, ENSEMBLE_FILE))
        return digest({name: hashlib.file_digest(archive.open(name), "sha256").hexdigest() for name in names})  # type: ignore[arg-type]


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
