"""Delimited tables as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.errors import AacError

MAX_TABLE_BYTES = 200_000_000  # AudioCaps' has 4 MB

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 50


@dataclass(frozen=True)
class Row:
    where: str  # "captions.csv, line 12"
    cells: dict[str, str]  # by column name, lower-cased and with underscores


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    if not path.is_file():
        raise AacError(f"{path}: no such file")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise AacError(f"{path}: over the limit of {MAX_TABLE_BYTES // 10**6} MB for a table")
    try:
        return path.read_text(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise AacError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8 ('CSV UTF-8')") from error


def read_table(
    path: Path, is_header: Callable[[list[str]], bool], expected: str, encoding: str = "utf-8-sig"
) -> Iterator[Row]:
    """The rows under the first line that `is_header` accepts. `expected` describes that line."""
    lines = read_text(path, encoding).split("\n")
    start, separator, header = _find_header(lines, is_header, f"{path}: no header line with {expected}")
    columns = [_column_name(cell) for cell in header]
    if repeated := {name for name in columns if name and columns.count(name) > 1}:
        raise AacError(f"{path}, line {start + 1}: the column {min(repeated)!r} is there twice")

    # A cell keeps its spaces, since file names begin with them, unless the header too is typed "a, b".
    spaced = all(cell.startswith(" ") for cell in header[1:] or ["one column"])
    body = io.StringIO("\n".join(lines[start + 1 :]))
    reader = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
    where = f"{path}, line {start + 2}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise AacError(f"{where}: more cells than columns; quote any cell that holds {separator!r}")
            if any(cell.strip() for cell in cells) and cells != header:
                yield Row(where, dict(zip(columns, cells + [""] * len(columns), strict=False)))
            where = f"{path}, line {start + 2 + reader.line_num}"
    except csv.Error as error:
        raise AacError(f"{where}: a quotation mark is unpaired, or a cell is too long ({error})") from error


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def _column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def _find_header(lines: list[str], is_header: Callable[[list[str]], bool], problem: str) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_MAX_TITLE_LINES]):
        splits = {separator: next(csv.reader([line[:20_000]], delimiter=separator)) for separator in _SEPARATORS}
        for separator, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            if is_header([_column_name(cell) for cell in cells]):
                return number, separator, cells
    first = next((line for line in lines if line.strip()), None)
    raise AacError(f"{problem}; " + (f"it begins with {first[:100]!r}" if first else "it is empty"))
