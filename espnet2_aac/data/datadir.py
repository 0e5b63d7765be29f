"""Kaldi data directories: `wav.scp` or `feats.scp`, `captions` (or `text`), `utt2name`, and optionally `segments`."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from espnet2_aac.data.ark import Matrix, append_matrix
from espnet2_aac.data.atomic import atomic_open, write_text
from espnet2_aac.data.captions import clean_caption, normalize_caption
from espnet2_aac.data.tables import read_text
from espnet2_aac.errors import AacError, listing

TO_THE_END = -1.0  # as the end of a segment
FEATS_FILE = "feats.scp"
FEATURE_DIR_FILES = ("utt2name", "captions", "notes", "feats.ark", FEATS_FILE)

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
    no_audio: str = ""  # why it has none. Then `path` holds its features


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
    _write_all_but_the_sources(folder, clips, notes)
    write_table(folder / "wav.scp", ((clip.id, clip.path.absolute()) for clip in clips))


def write_feature_dir(folder: Path, clips: Sequence[Clip], features: Iterable[Matrix], notes: Iterable[str]) -> None:
    """With a matrix for each clip in place of its audio."""
    _write_all_but_the_sources(folder, clips, notes)
    with atomic_open(path := folder.absolute() / "feats.ark") as ark:
        offsets = {c.id: append_matrix(ark, c.id, matrix, 32)[0] for c, matrix in zip(clips, features, strict=True)}
    write_table(folder / FEATS_FILE, ((key, f"{path}:{offset}") for key, offset in offsets.items()))


def _write_all_but_the_sources(folder: Path, clips: Sequence[Clip], notes: Iterable[str]) -> None:
    if len({clip.id for clip in clips}) < len(clips):
        raise AacError(f"{folder}: two clips have the same id")
    write_table(folder / "utt2name", ((clip.id, clip.name) for clip in clips))
    write_table(folder / "captions", ((clip.id, caption) for clip in clips for caption in clip.captions))
    write_notes(folder, notes)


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
    table, sources = _read_sources(folder)
    captions = read_captions(folder)
    names = read_mapping(folder / "utt2name") if (folder / "utt2name").exists() else {}

    if not sources:
        raise AacError(f"{folder / table}: lists no clips")
    if unknown := sorted(captions.keys() - sources.keys()):
        raise AacError(f"{folder}: captions of clips that {table} lacks: {listing(unknown)}")
    if captions and (uncaptioned := sorted(sources.keys() - captions.keys())):
        raise AacError(f"{folder}: clips without a caption: {listing(uncaptioned)}")
    # Without utt2name, the files' own names serve if they tell the clips apart.
    named_by_file = len({c.path.name for c in sources.values() if c.offset is None and not c.no_audio}) == len(sources)
    return [
        Clip(
            key,
            source.path,
            names.get(key, source.path.name if named_by_file else key),
            tuple(captions.get(key, ())),
            source.span,
            source.channel,
            source.offset,
            source.no_audio,
        )
        for key, source in sorted(sources.items())
    ]


def read_feature_entries(folder: Path, no_audio: str = "") -> dict[str, Clip]:
    """Where each clip's matrix lies, by id."""
    if not (path := folder / FEATS_FILE).is_file():
        raise AacError(f"{folder}: has no {FEATS_FILE}, which feats_type: extracted reads. Stage 2 prepares it")
    if not (entries := {key: entry.strip() for key, entry in read_mapping(path).items()}):
        raise AacError(f"{path}: lists no clips")
    for key, entry in entries.items():
        if entry.endswith("|") or re.search(r":\d+\[.*\]$", entry):
            kind = "a shell pipe, which is never run" if entry.endswith("|") else "a range of a matrix"
            raise AacError(f"{path}: the entry of {key!r} is {kind}; write the matrices out, as copy-feats does")
    return {key: _source(key, entry, no_audio) for key, entry in entries.items()}


def _read_sources(folder: Path) -> tuple[str, dict[str, Clip]]:
    """The table that lists the clips, and those: `wav.scp` wherever its audio can be read."""
    has_features = (folder / FEATS_FILE).is_file()
    if (folder / "wav.scp").is_file():
        entries = {key: entry.strip() for key, entry in read_mapping(folder / "wav.scp").items()}
        if (piped := next((key for key, entry in entries.items() if entry.endswith("|")), None)) is None:
            sources, segments = {key: _source(key, entry) for key, entry in entries.items()}, folder / "segments"
            return "wav.scp", _read_segments(segments, sources) if segments.exists() else sources
        no_audio = (
            f"{folder / 'wav.scp'}: the entry of {piped!r} is a shell pipe, which is never run; "
            "convert the audio and list its files"
        )
    elif has_features:
        no_audio = f"{folder}: has features but no audio (a {FEATS_FILE}, and no wav.scp)"
    else:
        no_audio = f"{folder}: not a data directory: it has no wav.scp, nor a {FEATS_FILE}. Stage 2 prepares it"
    if not has_features:
        raise AacError(no_audio)
    return FEATS_FILE, read_feature_entries(folder, no_audio)


def _source(key: str, entry: str, no_audio: str = "") -> Clip:
    offset = None
    if (in_ark := re.fullmatch(r"(.+):([0-9]{1,18})", entry)) and not os.path.isfile(entry):
        entry, offset = in_ark[1], int(in_ark[2])
    return Clip(key, Path(entry).absolute(), key, offset=offset, no_audio=no_audio)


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
