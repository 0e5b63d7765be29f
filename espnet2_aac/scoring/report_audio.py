"""Where a report's player finds each clip."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from espnet2_aac.errors import AacError, listing
from espnet2_aac.fileio.atomic import copy_file
from espnet2_aac.fileio.datadir import TO_THE_END, Clip
from espnet2_aac.progress import progress

logger = logging.getLogger(__name__)

_RATE = 44100


def href(target: Path, page: Path) -> str:
    """Relative, so that the page needs no server."""
    return "./" + quote(os.fsencode(os.path.relpath(target.resolve(), page.parent.resolve())))


def linked_audio(clips: Sequence[Clip], page: Path) -> list[str | None]:
    """None for a clip that a browser cannot play where it lies: one in an ark, or one channel of a file."""

    def link(clip: Clip) -> str:
        times = ",".join(f"{seconds:f}" for seconds in clip.span or () if seconds != TO_THE_END)
        return href(clip.path, page) + (f"#t={times}" if times else "")

    if missing := _missing(clips):
        logger.warning("%s cannot play %d missing audio files, such as %s", page, len(missing), missing[0])
    return [link(clip) if clip.offset is None and clip.channel is None else None for clip in clips]


def copied_audio(clips: Sequence[Clip], page: Path) -> list[str | None]:
    """Into a folder beside the page, under numbers, which every file system and archive can hold.

    Of a longer recording, only the clip is given away.
    """
    from espnet2_aac.fileio.audio import read_clip, write_audio

    if missing := _missing(clips):
        raise AacError(f"audio files to copy are missing: {listing(missing, 5)}")
    links: list[str | None] = []
    for number, clip in enumerate(progress(clips, "audio"), 1):
        stem = audio_folder(page) / f"{number:05d}"
        if (clip.span, clip.channel, clip.offset) == (None, None, None):
            copy_file(clip.path, target := stem.with_suffix(clip.path.suffix))
        else:
            write_audio(target := stem.with_suffix(".flac"), read_clip(clip, _RATE).wave, _RATE)
        links.append(href(target, page))
    return links


def audio_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}_audio")


def _missing(clips: Sequence[Clip]) -> list[str]:
    return [str(path) for path in dict.fromkeys(clip.path for clip in clips) if not path.is_file()]
