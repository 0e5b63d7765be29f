"""Any corpus that is a table of captions and a folder of audio.

What the readers of JSON and YAML corpora share.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from espnet2_aac.data.audio_files import ExcerptIndex, NameIndex, search_folder
from espnet2_aac.data.captions import Captioned, clean_caption, normalize_caption, read_references
from espnet2_aac.data.datadir import Clip, clip_id, write_data_dir
from espnet2_aac.errors import AacError, closest, listing

logger = logging.getLogger(__name__)


_MOST_REPORTED = 5


def find_clips(rows: Sequence[Captioned], audio_dir: Path, scope: str) -> list[Clip]:
    """Each row with its file, which it names by its path within `audio_dir`, or as AudioCaps does."""
    if not audio_dir.is_dir():
        raise AacError(f"{audio_dir}: no such folder")
    prefix = str(audio_dir / "_")[:-1]  # Path.relative_to would take longer than all the rest
    files, others = ([str(path).removeprefix(prefix) for path in paths] for paths in search_folder(audio_dir))
    index, excerpts = NameIndex(files), ExcerptIndex(files if any(row.excerpt for row in rows) else ())
    found = [
        row.name
        if os.path.isfile(os.path.join(audio_dir, row.name))
        else index.find(row.name) or (excerpts.find(row.excerpt) if row.excerpt else None)
        for row in rows
    ]
    if missing := [row for row, name in zip(rows, found, strict=True) if name is None]:
        taken = set(found)
        likely = [name for name in files if name not in taken] or files
        lines = [
            f"{row.where}: no audio file {row.name!r} in {audio_dir}{closest(row.name, likely)}"
            for row in missing[:_MOST_REPORTED]
        ]
        raise AacError("\n".join([*lines, f"{len(missing)} of {len(rows)} files are missing"]))

    clips: dict[str, Clip] = {}
    base = os.path.join(os.path.abspath(audio_dir), "")
    for row, name in zip(rows, filter(None, found), strict=True):
        if (plain := os.path.normpath(name).removeprefix(base)) in clips:
            raise AacError(f"{row.where}: {row.name!r} and {clips[plain].name!r} name the same file; use one form")
        clips[plain] = Clip(clip_id(name, scope), audio_dir / name, name, row.captions)
    for names, what in (files, "audio file(s) that the table does not list"), (others, "other file(s)"):
        if unlisted := [name for name in names if name not in clips]:
            logger.info("%s: passed over %d %s: %s", audio_dir, len(unlisted), what, listing(unlisted, 3))
    return list(clips.values())


def prepare_table(table: Path, audio_dir: Path, data_dir: Path, encoding: str | None = None) -> dict[str, int]:
    clips = find_clips(read_references(table, encoding), audio_dir, data_dir.resolve().name)
    write_data_dir(data_dir, clips)
    return {str(data_dir): len(clips)}


def entry[T](record: Any, key: str, kind: type[T], where: str) -> T:
    if not isinstance(record, dict) or key not in record:
        raise AacError(f"{where}: has no {key!r}")
    if not isinstance(record[key], kind):
        raise AacError(f"{where}: {key!r} must be {'a list' if kind is list else 'text'}, not {record[key]!r:.60}")
    return record[key]


def captions_in(values: Iterable[object], where: str) -> tuple[str, ...]:
    """As in a table, a value without a word is no caption."""
    captions = []
    for value in (value for value in values if value is not None):
        if not isinstance(value, str):
            raise AacError(f"{where}: a caption must be text, not {value!r:.60}")
        captions += [caption] if normalize_caption(caption := clean_caption(value, where)) else []
    return tuple(captions)
