"""Any corpus that is a table of captions and a folder of audio."""

import os
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.errors import AacError, closest
from espnet2_aac.fileio.captions import Captioned, NameIndex, read_references
from espnet2_aac.fileio.datadir import Clip, clip_id, write_data_dir
from espnet2_aac.fileio.folders import audio_files
from espnet2_aac.text import normalize_caption

_MOST_REPORTED = 5


def find_clips(rows: Sequence[Captioned], audio_dir: Path, scope: str) -> list[Clip]:
    """Each row with its file, which it names by its path within `audio_dir`."""
    if not audio_dir.is_dir():
        raise AacError(f"{audio_dir}: no such folder")
    index = NameIndex(path.relative_to(audio_dir).as_posix() for path in audio_files(audio_dir))
    found = [row.name if os.path.isfile(audio_dir / row.name) else index.find(row.name) for row in rows]
    if missing := [row for row, name in zip(rows, found, strict=True) if name is None]:
        lines = [
            f"{row.where}: no audio file {row.name!r} in {audio_dir}{closest(row.name, index.names)}"
            for row in missing[:_MOST_REPORTED]
        ]
        raise AacError("\n".join([*lines, f"{len(missing)} of {len(rows)} files are missing"]))

    clips: dict[str, Clip] = {}
    for row, name in zip(rows, filter(None, found), strict=True):
        if name in clips:
            raise AacError(f"{row.where}: {row.name!r} and {clips[name].name!r} name the same file; use one form")
        if wordless := [caption for caption in row.captions if not normalize_caption(caption)]:
            raise AacError(f"{row.where}: the caption {wordless[0]!r} of {row.name!r} has no word")
        clips[name] = Clip(clip_id(name, scope), audio_dir / name, name, row.captions)
    return list(clips.values())


def prepare_table(table: Path, audio_dir: Path, data_dir: Path) -> dict[str, int]:
    clips = find_clips(read_references(table), audio_dir, data_dir.resolve().name)
    write_data_dir(data_dir, clips)
    return {str(data_dir): len(clips)}
