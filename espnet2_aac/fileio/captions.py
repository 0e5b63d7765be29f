"""Tables of file names and captions: wide as Clotho's, long as AudioCaps', or a system's output."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.tables import Row, format_csv, read_table
from espnet2_aac.text import MAX_CAPTION_CHARACTERS

# In order of preference, where a table has several.
_NAME_COLUMNS = ("file_name", "filename", "fname", "file", "audio_file", "audio", "path", "youtube_id", "name", "id")
_REFERENCE_COLUMNS = r"(caption|reference|description|text)s?_?\d*"
_CANDIDATE_COLUMNS = ("caption_predicted", "cands", "candidate", "prediction", "caption", "text")


@dataclass(frozen=True)
class Captioned:
    name: str
    captions: tuple[str, ...]
    where: str  # its first row


def clean_caption(caption: str, where: str) -> str:
    """On one line, and within the limit."""
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise AacError(f"{where}: a caption of {len(caption)} characters is over the limit of {MAX_CAPTION_CHARACTERS}")
    return " ".join(caption.split())


def read_references(path: Path) -> list[Captioned]:
    """Every name with all its captions, from any number of columns and rows."""

    def caption_columns(columns: Iterable[str]) -> list[str]:
        matching = sorted(column for column in columns if re.fullmatch(_REFERENCE_COLUMNS, column))
        return [column for column in matching if column.startswith("caption")] or matching

    rows = read_table(
        path,
        lambda columns: bool(_first(_NAME_COLUMNS, columns) and caption_columns(columns)),
        "the columns file_name and caption (or caption_1, caption_2, ...)",
    )
    captions: dict[str, list[str]] = defaultdict(list)
    first_row: dict[str, str] = {}
    for row in rows:
        name = _name(row)
        first_row.setdefault(name, row.where)
        cleaned = (clean_caption(row.cells[column], row.where) for column in caption_columns(row.cells))
        captions[name] += filter(None, cleaned)
    for name, found in captions.items():
        if not found:
            raise AacError(f"{first_row[name]}: {name!r} has no caption")
    if not captions:
        raise AacError(f"{path}: no rows under the header")
    return [Captioned(name, tuple(found), first_row[name]) for name, found in captions.items()]


def read_candidates(path: Path) -> list[Captioned]:
    """A system's output, a row each. A caption may be empty."""
    rows = read_table(
        path,
        lambda columns: bool(_first(_NAME_COLUMNS, columns) and _first(_CANDIDATE_COLUMNS, columns)),
        "the columns file_name and caption_predicted",
    )
    return [
        Captioned(_name(row), (clean_caption(row.cells[_first(_CANDIDATE_COLUMNS, row.cells)], row.where),), row.where)
        for row in rows
    ]


def format_candidates(captions: Iterable[tuple[str, str]]) -> str:
    """DCASE's output format, with each name byte for byte."""
    return format_csv([("file_name", "caption_predicted"), *captions])


class NameIndex:
    """Finds a name as written or else, if only one fits, despite what spreadsheets and file systems
    do to names: trimmed spaces, another letter case, another Unicode form, a dropped audio suffix."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)
        self._loose: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self._loose[self._key(name)].append(name)

    def find(self, name: str) -> str | None:
        if name in self.names:
            return name
        matches = self._loose.get(self._key(name), [])
        return matches[0] if len(matches) == 1 else None

    @staticmethod
    def _key(name: str) -> str:
        return re.sub(r"\.(wav|flac|ogg|mp3)$", "", unicodedata.normalize("NFKC", name).strip().casefold())


def _first(wanted: Iterable[str], columns: Iterable[str]) -> str:
    return next((column for column in wanted if column in columns), "")


def _name(row: Row) -> str:
    name = row.cells[_first(_NAME_COLUMNS, row.cells)]
    if not name.strip() or "\n" in name:
        raise AacError(f"{row.where}: the file name is empty or holds a line break")
    return name
