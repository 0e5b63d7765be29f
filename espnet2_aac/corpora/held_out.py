"""Keeping the recordings of validation and test sets out of a pre-training corpus.

Corpora cut other excerpts from one recording, so a digest of the audio finds none of them. Freesound's and YouTube's
ids do.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from espnet2_aac.data.datadir import Clip, write_data_dir
from espnet2_aac.data.tables import Row, read_table
from espnet2_aac.errors import AacError

logger = logging.getLogger(__name__)

type Origin = tuple[Literal["freesound", "youtube", "file"], str]

YOUTUBE_ID = r"[A-Za-z0-9_-]{11}"
_NO_ID = "not found"  # as Clotho's metadata has it


@dataclass
class HeldOut:
    tables: Sequence[Path]
    origins: dict[Origin, str] = field(default_factory=dict)  # the name of the table that has each
    without_id: Counter[str] = field(default_factory=Counter)  # rows, by table

    def write_the_rest(
        self, data_dir: Path, clips: Iterable[tuple[Clip, Iterable[Origin]]], notes: Sequence[str] = ()
    ) -> dict[str, int]:
        """A data directory of the clips that are not held out. Its notes count those that are."""
        kept, leaks = [], Counter(dict.fromkeys((table.name for table in self.tables), 0))
        for clip, origins in clips:
            if table := next(filter(None, map(self.origins.get, origins)), None):
                leaks[table] += 1
            else:
                kept.append(clip)
        counts = ", ".join(f"{count:,} of {table}" for table, count in leaks.items())
        own = [f"clips from held-out recordings are left out: {counts}" if leaks else "no held-out table was given"]
        own += [f"{count:,} rows of {table} have no id to compare" for table, count in self.without_id.items()]
        logger.info("%s", note := f"{data_dir.name}: {'; '.join([*own, *notes])}.")
        if not kept:
            raise AacError(f"no clip is left of {note}")
        write_data_dir(data_dir, kept, [note])
        return {str(data_dir): len(kept)}


def read_held_out(tables: Sequence[Path], encoding: str | None = None, by_name: bool = True) -> HeldOut:
    """Tables as Clotho's metadata or as AudioCaps'. With `by_name`, one without ids counts by its file names."""
    held_out, columns = HeldOut(tables), ["sound_id", "youtube_id", *["file_name"] * by_name]
    expected = f"one of the columns {', '.join(columns)} (of Clotho, give clotho_metadata_*.csv)"
    for table in tables:
        rows = list(read_table(table, lambda own: bool({*own} & {*columns}), expected, encoding or "ISO-8859-1"))
        if not rows:
            raise AacError(f"{table}: no rows under the header")
        for origins in map(_origins, rows):
            held_out.origins |= dict.fromkeys(origins, table.name)
            held_out.without_id.update([] if origins else [table.name])
    return held_out


def freesound_origin(value: object) -> list[Origin]:
    """Of a number, also as pandas writes it in a column with gaps."""
    number = re.fullmatch(r"0*([0-9]+)(\.0+)?", str(value).strip())
    return [("freesound", number[1])] if number else []


def file_origin(name: str) -> Origin:
    return "file", Path(name.strip()).stem.casefold()


def _origins(row: Row) -> list[Origin]:
    if not row.cells.keys() & {"sound_id", "youtube_id"}:
        return [file_origin(row.cells["file_name"])]
    sound, video = (row.cells.get(column, "").strip() for column in ("sound_id", "youtube_id"))
    if not (origins := freesound_origin(sound)) and sound.lower() not in ("", _NO_ID):
        raise AacError(f"{row.where}: {sound!r} is no Freesound id, so a leak of this clip would go unseen")
    if video and not re.fullmatch(YOUTUBE_ID, video):
        raise AacError(f"{row.where}: {video!r} is no YouTube id; a spreadsheet may have taken it for a formula")
    return [*origins, ("youtube", video)] if video else origins
