"""Reads which part of a recording a table's row describes: a span of time, a channel, or both.

A row gives the part in columns such as `start_time` and `end_time`, or at the end of the file name, as in
`walk.wav#t=0.00,9.50`. What could be read in two ways is refused.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from espnet2_aac.data.tables import Row
from espnet2_aac.errors import AacError, listing

TO_THE_END = -1.0  # as the end of a span, as in Kaldi's `segments`

_TIME_COLUMN = re.compile(
    r"(?:(?:segment|clip|event|time|t)_?)?"
    r"(?:(?P<start>start|begin|onset|from)|(?P<end>end|stop|to)|(?P<offset>offset)|(?P<duration>duration|dur))"
    r"(?:_?time(?:stamp)?)?_?(?:in_)?(?:s|secs?|seconds?|(?P<ms>ms|msec|milliseconds?)|(?P<other>samples?|frames?|min))?"
)
_POSITION_COLUMN = re.compile(
    r"(^|_)(start|begin|onset|offset|end|stop|segment|span|chan|track)|^(time(stamp|code)?s?|t[01])$"
)
# Words that make two headings a start and an end, as in `audio_start` and `audio_end`, or Praat's `tmin` and `tmax`.
_BOUNDS = (
    ("start|begin|onset", "end|stop|offset"),
    ("(?<=^[tx])_?min$", "(?<=^[tx])_?max$"),
    ("^(t0|in)$", "^(t1|out)$"),
)
_DATE = re.compile(r"\d{4}-\d\d-|\d[/.]\d\d?[/.]\d")
_TIME = re.compile(r"((?:\d+:){0,2})(\d*[.,]?\d+(?:[eE][+-]?0?\d)?)(?: ?s)?")
_FRAGMENT = re.compile(r"(.+)#(?:t=([\d:.]+)(?:,([\d:.]+))?)?(?:&?channel=(\d+))?(?<!#)")
_CHANNELS = {"left": 0, "l": 0, "a": 0, "right": 1, "r": 1, "b": 1} | {str(number): number for number in range(64)}


@dataclass(frozen=True)
class Part:
    """A whole audio file, or a part of one."""

    file: str
    span: tuple[float, float] | None = None  # start and end in seconds; the end may be TO_THE_END
    channel: int | None = None  # counted from 0

    @property
    def name(self) -> str:
        """The file's name followed by the part, as `caption --format csv` writes it."""
        times = ",".join(f"{seconds:.2f}" for seconds in self.span or () if seconds != TO_THE_END)
        fragment = f"t={times}&" if times else ""
        fragment += "" if self.channel is None else f"channel={self.channel}"
        return f"{self.file}#{fragment.rstrip('&')}" if fragment else self.file


def read_parts(rows: Sequence[Row], files: Sequence[str]) -> list[Part]:
    """Return the part of its file that each row describes.

    In a table with `youtube_id`, such as AudioCaps', times count from the start of the video. Its files are already
    cut, so each is taken whole.

    Args:
        rows: The rows of one table.
        files: The file name in each row.

    Raises:
        AacError: if a time or a channel is ambiguous or impossible.
    """
    columns = list(dict.fromkeys(column for row in rows for column in row.cells))
    times, channels = {} if "youtube_id" in columns else _time_columns(rows, columns), _channels(rows)
    if not times and "youtube_id" not in columns:
        _refuse_unknown_time_columns(rows, columns)
    unread = set(filter(_POSITION_COLUMN.search, columns)) - {column for column, _ in times.values()}
    parts, first_rows = [], dict[str, Row]()
    for row, file, channel in zip(rows, files, channels, strict=True):
        cells = {role: (row.cells.get(column, "").strip(), unit) for role, (column, unit) in times.items()}
        if fragment := _FRAGMENT.fullmatch(file):
            if any(cell for cell, _ in cells.values()) or channel is not None:
                raise AacError(f"{row.where}: both the name {file!r} and other columns give an excerpt; keep one")
            file, cells = fragment[1], {"start": (fragment[2], 1), "end": (fragment[3], 1)}
            channel = int(fragment[4]) if fragment[4] else None
        seconds = {role: _seconds(cell, unit, row.where) for role, (cell, unit) in cells.items() if cell}
        parts.append(part := Part(file, _span(seconds, row.where), channel))
        first = first_rows.setdefault(part.name, row)
        for column in unread:
            values = {first.cells.get(column, "").strip(), row.cells.get(column, "").strip()}
            if len(values) == 2 and all(re.search(r"\d", value) and not _DATE.search(value) for value in values):
                raise AacError(
                    f"{row.where}: {file!r} has another {column!r} here than in an earlier row. If these are excerpts "
                    "of the file, give their seconds in the columns start and end of a table without youtube_id. "
                    "Otherwise delete that column"
                )
    return parts


def _time_columns(rows: Sequence[Row], columns: list[str]) -> dict[str, tuple[str, int]]:
    """Find the columns of `start` and of `end` or `duration`, if there are any, with their units per second."""
    found, units = defaultdict(list), {}
    for column in columns:
        if (match := _TIME_COLUMN.fullmatch(column)) and any(re.search(r"\d", r.cells.get(column, "")) for r in rows):
            found[next(role for role in ("start", "end", "offset", "duration") if match[role])].append(column)
            units[column] = 0 if match["other"] else 1000 if match["ms"] else 1
    # `offset` is the end beside `onset`, as in DCASE's tables, and else the start, as in NeMo's manifests.
    found["end" if found["start"] else "start"] += found["offset"]
    if not found["start"] and not found["end"]:
        return {}
    roles = {role: found[role] for role in ("start", "end" if found["end"] else "duration")}
    for role, candidates in roles.items():
        if len(candidates) > 1:
            raise AacError(f"{rows[0].where}: both {candidates[0]!r} and {candidates[1]!r} give the {role}; keep one")
        if not candidates:
            raise AacError(
                f"{rows[0].where}: the table has {listing(found['start'] + found['end'])}, but no column says where an "
                f"excerpt {'starts' if role == 'start' else 'ends'}. Give both start and end; or, if each file "
                "holds only its excerpt, delete that column"
            )
        if not units[candidates[0]]:
            raise AacError(f"{rows[0].where}: give the times of {candidates[0]!r} in seconds, as start and end")
    return {role: (column, units[column]) for role, [column] in roles.items()}


def _refuse_unknown_time_columns(rows: Sequence[Row], columns: list[str]) -> None:
    """Refuse two columns of times that look like a start and an end, under headings that are not read."""
    timed = [column for column in columns if any(_TIME.fullmatch(row.cells.get(column, "").strip()) for row in rows)]
    for (start, end), first, second in itertools.product(_BOUNDS, timed, timed):
        if first != second and re.sub(start, "*", first, count=1) == re.sub(end, "*", second, count=1):
            raise AacError(
                f"{rows[0].where}: {first!r} and {second!r} seem to give an excerpt. Name them start and end if they "
                "are seconds within the file; or, if each file holds only its excerpt, delete them"
            )


def _seconds(cell: str, units_per_second: int, where: str) -> float:
    """Parse a number or `[hh:]mm:ss`, with a decimal point or comma."""
    if re.fullmatch(r"-1([.,]0+)?", cell):
        return TO_THE_END
    time = _TIME.fullmatch(cell)
    may_hold_thousands = re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell if units_per_second == 1 else cell.replace(".", ","))
    if not time or may_hold_thousands:
        raise AacError(f"{where}: {cell!r} is no time, or is ambiguous. Write it as 90.5 or 1:30.5")
    minutes = sum(int(digits) * 60**place for place, digits in enumerate(reversed(time[1].split(":")[:-1])))
    return 60 * minutes + float(time[2].replace(",", ".")) / (1 if time[1] else units_per_second)


def _span(seconds: dict[str, float], where: str) -> tuple[float, float] | None:
    """Turn a row's start and its end or duration into a span. A row without either end describes the whole file."""
    if "start" not in seconds and "end" not in seconds:
        return None
    start = seconds.get("start", 0.0)
    end = round(start + seconds["duration"], 6) if "duration" in seconds else seconds.get("end", TO_THE_END)
    if start < 0 or (end <= start and end != TO_THE_END):
        raise AacError(f"{where}: an excerpt must end after it starts, but this one lasts from {start:g} to {end:g} s")
    return start, end


def _channels(rows: Sequence[Row]) -> list[int | None]:
    """Read each row's `channel`. A column that names no audio channel, such as a broadcaster's, gives none."""
    cells = [row.cells.get("channel", "").strip().lower().removesuffix(".0") for row in rows]
    numbers = [cell for cell in cells if cell.isdecimal() and cell in _CHANNELS]
    if numbers and "0" not in numbers:
        raise AacError(
            f"{rows[0].where}: it is unclear whether the column 'channel' counts from 0 or from 1. Write left or "
            "right, or end the file's name in #channel=N, counted from 0; or delete the column to use all channels"
        )
    return [_CHANNELS.get(cell) for cell in cells]
