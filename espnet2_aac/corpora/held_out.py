"""Keeps the recordings of validation and test sets out of a pre-training corpus.

Corpora cut different excerpts from one recording, so comparing audio would find none of them. This compares a clip's
origin instead: its id on Freesound or YouTube, or else its file name.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from espnet2_aac.corpora import write_corpus_dir
from espnet2_aac.data.datadir import Clip
from espnet2_aac.data.tables import Row, read_table
from espnet2_aac.errors import AacError

logger = logging.getLogger(__name__)

type Origin = tuple[Literal["freesound", "youtube", "file"], str]

YOUTUBE_ID = r"[A-Za-z0-9_-]{11}"
_NO_ID = "not found"  # as Clotho's metadata has it
_DCASE_COLUMNS = {"index", "id"}  # of the list of Freesound ids that DCASE forbids


@dataclass
class HeldOut:
    """The origins of the recordings that must not be trained on."""

    tables: Sequence[Path]
    origins: dict[Origin, str] = field(default_factory=dict)  # the name of the table that has each
    without_id: Counter[str] = field(default_factory=Counter)  # rows, by table

    def write_the_rest(
        self, data_dir: Path, clips: Iterable[tuple[Clip, Iterable[Origin]]], notes: Sequence[str] = ()
    ) -> dict[str, int]:
        """Write a data directory of the clips that are not held out, with a note that counts those that are.

        Args:
            data_dir: The directory to write.
            clips: Each clip with the origins that it may have.
            notes: Further clauses for that note.

        Returns:
            The number of clips, under the directory's name.

        Raises:
            AacError: if no clip is left.
        """
        kept, leaks = [], Counter(dict.fromkeys((table.name for table in self.tables), 0))
        for clip, origins in clips:
            if table := next(filter(None, map(self.origins.get, origins)), None):
                leaks[table] += 1
            else:
                kept.append(clip)
        counts = ", ".join(f"{count:,} of {table}" for table, count in leaks.items())
        remarks = [f"clips from held-out recordings are left out: {counts}" if leaks else "no held-out table was given"]
        remarks += [f"{count:,} rows of {table} have no id to compare" for table, count in self.without_id.items()]
        logger.info("%s", note := f"{data_dir.name}: {'; '.join([*remarks, *notes])}.")
        if not kept:
            raise AacError(f"no clip is left of {note}")
        write_corpus_dir(data_dir, kept, [note])
        return {str(data_dir): len(kept)}


def read_held_out(tables: Sequence[Path], encoding: str | None = None, by_name: bool = True) -> HeldOut:
    """Read the origins of the recordings in tables of validation and test sets.

    Args:
        tables: Clotho's metadata, AudioCaps' tables, or DCASE's list of Freesound ids.
        encoding: The encoding of a table that is not UTF-8; by default that of Clotho's metadata.
        by_name: Accept a table without ids, and compare its file names.

    Raises:
        AacError: if a table has no ids or a malformed one, which would hide a leak.
    """
    held_out, columns = HeldOut(tables), ["sound_id", "youtube_id"] + (["file_name"] if by_name else [])
    expected = f"one of the columns {', '.join(columns)} (of Clotho, give clotho_metadata_*.csv)"

    def is_header(names: list[str]) -> bool:
        """Say whether a line names a column of ids, or the columns of DCASE's list."""
        return any(name in columns for name in names) or ({*names} >= _DCASE_COLUMNS and "file_name" not in names)

    for table in tables:
        rows = [_origins(row) for row in read_table(table, is_header, expected, encoding or "ISO-8859-1")]
        if not any(rows):
            raise AacError(f"{table}: no row has an id, so nothing could be left out")
        held_out.origins |= {origin: table.name for origins in rows for origin in origins}
        held_out.without_id += Counter({table.name: rows.count([])})
    return held_out


def freesound_origin(value: object) -> list[Origin]:
    """Return the origin that a Freesound id stands for, or none if `value` is no id. pandas may write 12 as `12.0`."""
    number = re.fullmatch(r"0*([0-9]+)(\.0+)?", str(value).strip())
    return [("freesound", number[1])] if number else []


def file_origin(name: str) -> Origin:
    """Return the origin that stands for a file's name, whatever its folder, suffix and letter case."""
    return "file", Path(name.strip()).stem.casefold()


def _origins(row: Row) -> list[Origin]:
    """Return the origins of one row of a held-out table."""
    cells = row.cells
    if "file_name" in cells and not cells.keys() & {"sound_id", "youtube_id"}:
        return [file_origin(cells["file_name"])]
    video = cells.get("youtube_id", "").strip()
    sound = cells.get("sound_id", "" if "youtube_id" in cells else cells.get("id", "")).strip()
    if not (origins := freesound_origin(sound)) and sound.lower() not in ("", _NO_ID):
        raise AacError(f"{row.where}: {sound!r} is no Freesound id, so a leak of this clip would go unseen")
    if video and not re.fullmatch(YOUTUBE_ID, video):
        raise AacError(f"{row.where}: {video!r} is no YouTube id; a spreadsheet may have taken it for a formula")
    return [*origins, ("youtube", video)] if video else origins
