"""Kaldi data directories: `wav.scp`, `captions` (or `text`), `utt2name`, and optionally `segments`."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from espnet2_aac.errors import AacError, listing
from espnet2_aac.fileio.atomic import write_text
from espnet2_aac.fileio.captions import clean_caption
from espnet2_aac.fileio.tables import read_text
from espnet2_aac.text import normalize_caption

TO_THE_END = -1.0  # as the end of a segment

_MAX_SECONDS = 1e9


@dataclass(frozen=True)
class Clip:
    id: str
    path: Path
    name: str  # the original file name, byte for byte
    captions: tuple[str, ...] = ()
    span: tuple[float, float] | None = None  # seconds, from a `segments` file; the end may be TO_THE_END
    channel: int | None = None  # counted from 0; None mixes them
    offset: int | None = None  # of the audio in `path`, if that is an ark


def clip_id(name: str, scope: str = "") -> str:
    """A readable id without spaces. The hash parts `Car Keys` from `Car_Keys`, and one split from another."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", Path(name).stem).strip("_")[:40] or "clip"
    return f"{readable}-{hashlib.sha256(f'{scope}/{name}'.encode()).hexdigest()[:10]}"


def write_table(path: Path, entries: Iterable[tuple[str, object]]) -> None:
    write_text(path, format_table(entries, path))


def format_table(entries: Iterable[tuple[str, object]], path: Path) -> str:
    """`<id> <value>` lines, sorted by the ids' bytes as Kaldi wants."""
    lines = [f"{key} {value}\n" for key, value in sorted(entries, key=lambda entry: entry[0].encode())]
    for line in lines:
        if line.count("\n") > 1 or "\r" in line:
            raise AacError(f"{path}: a line break cannot be part of a name or path: {line[:-1]!r}")
    return "".join(lines)


def read_entries(path: Path, encoding: str | None = None) -> Iterator[tuple[str, str, str]]:
    """(id, all that follows one separator, place) for each line."""
    for number, line in enumerate(read_text(path, encoding).split("\n"), 1):
        if line.strip():
            key, *value = re.split(r"[ \t]", line.lstrip(), maxsplit=1)
            if not "".join(value).strip():
                raise AacError(f"{path}, line {number}: nothing follows the id {key!r}")
            yield key, value[0], f"{path}, line {number}"


def read_mapping(path: Path) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for key, value, where in read_entries(path):
        if key in mapping:
            raise AacError(f"{where}: the id {key!r} is there twice")
        mapping[key] = value
    return mapping


def write_data_dir(folder: Path, clips: Sequence[Clip], notes: Iterable[str] = ()) -> None:
    """`notes` are departures from the paper that results on this data must state."""
    if len({clip.id for clip in clips}) < len(clips):
        raise AacError(f"{folder}: two clips have the same id")
    write_table(folder / "utt2name", ((clip.id, clip.name) for clip in clips))
    write_table(folder / "captions", ((clip.id, caption) for clip in clips for caption in clip.captions))
    write_notes(folder, notes)
    write_table(folder / "wav.scp", ((clip.id, clip.path.absolute()) for clip in clips))


def write_notes(folder: Path, notes: Iterable[str]) -> None:
    write_text(folder / "notes", "".join(f"{note}\n" for note in notes))


def read_notes(folder: Path) -> list[str]:
    path = folder / "notes"
    return [line for line in read_text(path).split("\n") if line.strip()] if path.exists() else []


def read_captions(folder: Path) -> dict[str, list[str]]:
    path = folder / "captions" if (folder / "captions").exists() else folder / "text"
    return read_caption_file(path) if path.exists() else {}


def read_caption_file(path: Path, encoding: str | None = None) -> dict[str, list[str]]:
    captions = defaultdict(list)
    for key, value, where in read_entries(path, encoding):
        caption = clean_caption(value, where)
        if not normalize_caption(caption):
            raise AacError(f"{where}: the caption {caption!r} has no word")
        captions[key].append(caption)
    return dict(captions)


def read_data_dir(folder: Path) -> list[Clip]:
    """The clips, sorted by id. Either all have captions or none has."""
    if not (folder / "wav.scp").is_file():
        raise AacError(f"{folder}: not a data directory: it has no wav.scp. Stage 2 prepares it")
    sources = {key: _recording(key, value, folder) for key, value in read_mapping(folder / "wav.scp").items()}
    captions = read_captions(folder)
    names = read_mapping(folder / "utt2name") if (folder / "utt2name").exists() else {}
    if (folder / "segments").exists():
        sources = _read_segments(folder / "segments", sources)

    if not sources:
        raise AacError(f"{folder / 'wav.scp'}: lists no clips")
    if unknown := sorted(captions.keys() - sources.keys()):
        raise AacError(f"{folder}: captions of clips that wav.scp lacks: {listing(unknown)}")
    if captions and (uncaptioned := sorted(sources.keys() - captions.keys())):
        raise AacError(f"{folder}: clips without a caption: {listing(uncaptioned)}")
    # Without utt2name, the files' own names serve if they tell the clips apart.
    named_by_file = len({c.path.name for c in sources.values() if c.offset is None}) == len(sources)
    return [
        Clip(
            key,
            source.path,
            names.get(key, source.path.name if named_by_file else key),
            tuple(captions.get(key, ())),
            source.span,
            source.channel,
            source.offset,
        )
        for key, source in sorted(sources.items())
    ]


def _recording(key: str, entry: str, folder: Path) -> Clip:
    entry, offset = entry.strip(), None
    if entry.endswith("|"):
        raise AacError(
            f"{folder / 'wav.scp'}: the entry of {key!r} is a shell pipe, which is never run; "
            "convert the audio and list its files"
        )
    if (in_ark := re.fullmatch(r"(.+):([0-9]{1,18})", entry)) and not os.path.isfile(entry):
        entry, offset = in_ark[1], int(in_ark[2])
    return Clip(key, Path(entry).absolute(), key, offset=offset)


def _read_segments(path: Path, recordings: dict[str, Clip]) -> dict[str, Clip]:
    segments = {}
    for key, value in read_mapping(path).items():
        try:
            recording, first, second, *more = value.split()
            start, end, channel = float(first), float(second), int(more[0]) if more else None
            in_order = 0 <= start < _MAX_SECONDS and (end == TO_THE_END or start < end < _MAX_SECONDS)
            if not in_order or len(more) > 1 or (channel or 0) < 0:
                raise ValueError(value)
            segments[key] = replace(recordings[recording], span=(start, end), channel=channel)
        except (ValueError, KeyError) as error:
            raise AacError(
                f"{path}: {key!r} needs a recording of wav.scp, a start and a later end (or -1), "
                "and may have a channel, counted from 0"
            ) from error
    return segments
