"""Hugging Face's AudioFolder: a `metadata.jsonl` whose lines name, in `file_name`, audio files relative to it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from espnet2_aac.corpora.held_out import YOUTUBE_ID, Origin, file_origin, freesound_origin, read_held_out
from espnet2_aac.corpora.table import captions_in, entry, find_clips
from espnet2_aac.data.captions import Captioned
from espnet2_aac.data.tables import read_text
from espnet2_aac.errors import AacError, listing

_CAPTION_KEYS = ("caption", "text", "description")  # in order of preference; also in the plural, or numbered
_FREESOUND_KEYS, _YOUTUBE_KEYS = ("sound_id", "freesound_id"), ("youtube_id", "ytid", "video_id")
_FREESOUND_LINK = re.compile(r"freesound\.org/(?:people/[^/]+/sounds|s)/([0-9]+)")
_YOUTUBE_LINK = re.compile(rf"(?:youtube\.com/watch\?v=|youtu\.be/)({YOUTUBE_ID})")


def prepare_audiofolder(
    table: Path, data_dir: Path, held_out: Sequence[Path] = (), encoding: str | None = None
) -> dict[str, int]:
    """A file may have several lines, and a line a list of captions."""
    unwanted, places = read_held_out(held_out, encoding), dict[str, str]()
    captions, origins = defaultdict[str, tuple[str, ...]](tuple), defaultdict[str, list[Origin]](list)
    for record, where in _records(table, encoding):
        places.setdefault(name := entry(record, "file_name", str, where), where)
        captions[name] += _captions(record, where)
        origins[name] += _origins(name, record)
    if not places:
        raise AacError(f"{table}: it is empty")
    if uncaptioned := [name for name in places if not captions[name]]:
        raise AacError(f"{places[uncaptioned[0]]}: {uncaptioned[0]!r} has no caption")
    rows = [Captioned(name, captions[name], where) for name, where in places.items()]
    clips = find_clips(rows, table.parent, data_dir.resolve().name)
    return unwanted.write_the_rest(data_dir, zip(clips, origins.values(), strict=True))


def _records(table: Path, encoding: str | None) -> Iterator[tuple[Any, str]]:
    for number, line in enumerate(read_text(table, encoding).split("\n"), 1):
        try:
            if line.strip():
                yield json.loads(line), f"{table}, line {number}"
        except (ValueError, RecursionError) as error:
            raise AacError(f"{table}, line {number}: each line must be one whole JSON object ({error})") from error


def _captions(record: dict[str, Any], where: str) -> tuple[str, ...]:
    for word in _CAPTION_KEYS:
        if values := [record[key] for key in sorted(record) if re.fullmatch(rf"{word}s?_?\d*", key.lower())]:
            return captions_in((one for own in values for one in (own if isinstance(own, list) else [own])), where)
    raise AacError(f"{where}: none of the keys {listing(_CAPTION_KEYS)}; it has {listing(record)}")


def _origins(name: str, record: dict[str, Any]) -> list[Origin]:
    """By its keys and links, and by the names that copies of Freesound and AudioSet give their files."""
    stem, text = Path(name).stem, " ".join(value for value in record.values() if isinstance(value, str))
    sounds = [*map(record.get, _FREESOUND_KEYS), *_FREESOUND_LINK.findall(text), stem.partition("__")[0]]
    videos = [*map(record.get, _YOUTUBE_KEYS), *_YOUTUBE_LINK.findall(text), stem[:11], stem.removeprefix("Y")[:11]]
    origins = [file_origin(name), *(origin for sound in sounds for origin in freesound_origin(sound))]
    return origins + [("youtube", video.strip()) for video in videos if isinstance(video, str)]
