"""A set of mix-ups on disk: a data directory that names pairs of clips where others name audio files."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from espnet2_aac.errors import AacError
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.atomic import write_text
from espnet2_aac.fileio.datadir import write_notes, write_table

MIXUPS_FILE = "mixups.jsonl"
_SOURCE_FILE = "source_set"


@dataclass(frozen=True)
class Mixup:
    id: str  # a mixture with several captions has several lines
    caption: str
    clips: tuple[str, str]  # ids in the source set


def write_mixup_dir(folder: Path, source_set: str, mixups: Sequence[Mixup], notes: Iterable[str]) -> None:
    write_text(folder / _SOURCE_FILE, f"{source_set}\n")
    write_table(folder / "captions", ((mixup.id, mixup.caption) for mixup in mixups))
    write_notes(folder, notes)
    formats.save_lines("mixups", folder / MIXUPS_FILE, map(asdict, mixups))


def shared_name(name: str) -> str:
    """`mixup_rule` for `mixup_rule-<hash>`. The sets of one source share their dumps' shards."""
    return re.sub(r"^(mixup_[a-z]+)-[0-9a-f]{8}$", r"\1", name)


def is_mixup_dir(folder: Path) -> bool:
    return (folder / MIXUPS_FILE).is_file() and (folder / _SOURCE_FILE).is_file()


def read_source_set(folder: Path) -> str:
    return (folder / _SOURCE_FILE).read_text("utf-8").strip()


def read_mixups(path: Path) -> list[Mixup]:
    try:
        return [Mixup(line["id"], line["caption"], tuple(line["clips"])) for line in formats.load_lines("mixups", path)]
    except (KeyError, TypeError, formats.Damaged) as error:
        raise AacError(f"{path}: damaged; delete it and run stage 6 again") from error
