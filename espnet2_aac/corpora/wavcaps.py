"""Prepares WavCaps (Mei et al., 2023): 400,000 clips from four sources, each with one caption written by ChatGPT.

It holds most of Clotho's recordings, those of DCASE's submission sets and many of AudioCaps', so it is read only
together with the tables of the held-out sets. Users bring their own copy, which may be partial.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.cache.entries import user_cache
from espnet2_aac.corpora import Survey
from espnet2_aac.corpora.held_out import YOUTUBE_ID, HeldOut, Origin, freesound_origin, read_held_out
from espnet2_aac.corpora.table import entry, log_unlisted
from espnet2_aac.data.audio_files import audio_files
from espnet2_aac.data.captions import captions_in
from espnet2_aac.data.datadir import Clip, clip_id
from espnet2_aac.data.formats import parse_json
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained.download import Remote, download

MAX_SECONDS = 30.0  # as long as Clotho's longest, and about what the paper's model takes
# A set's name, and its source's folder and JSON file.
SOURCES = {
    "audioset": ("AudioSet_SL", "as_final.json"),
    "bbc": ("BBC_Sound_Effects", "bbc_final.json"),
    "freesound": ("FreeSound", "fsd_final.json"),
    "soundbible": ("SoundBible", "sb_final.json"),
}
# The Freesound ids that DCASE 2024 forbade for training, as aac-datasets keeps them. Clotho's metadata has no ids
# for the submission sets, so only this list finds their recordings.
DCASE_LIST = "blacklist_clotho.full.v2.csv"
DCASE_REMOTE = Remote(
    "https://raw.githubusercontent.com/Labbeti/aac-datasets/82bc3a8a0ebe02e29ca3a13efc12e59f1ff321dc/"
    f"data/wavcaps/{DCASE_LIST}",
    "sha256:e49bceb098800f4329db3041bbc6fa4d8dbdbd262bf7415b5a7f5bad95ec64a6",
)
_ADVICE = (
    "A copy of WavCaps has json_files/SoundBible/sb_final.json, and that source's audio anywhere below a folder "
    f"SoundBible or SoundBible_flac; and so for any of {', '.join(folder for folder, _ in SOURCES.values())}"
)


def download_dcase_list(root: Path) -> list[Path]:
    """Find or download the list of recordings that DCASE forbids, if this copy of WavCaps has its Freesound part.

    Returns:
        The list's path, or nothing if the copy does not need it.

    Raises:
        AacError: if the list is needed and is neither in `root` nor to be downloaded.
    """
    if not _find(root, SOURCES["freesound"][1]):
        return []
    path = _find(root, DCASE_LIST) or user_cache("corpora") / DCASE_LIST
    try:
        return [download(DCASE_REMOTE, path)]
    except AacError as error:
        raise AacError(
            f"WavCaps holds recordings of DCASE's test sets, and the list that names them is missing: {error}. "
            f"Get that file elsewhere, and save it as {root / DCASE_LIST} or {path}"
        ) from error


def survey_wavcaps(root: Path | None) -> Survey:
    """Refuse a missing copy of WavCaps, and fetch DCASE's list, which is too small to wait for."""
    if root is None or not any(_find(root, name) for _, name in SOURCES.values()):
        raise AacError(f"these settings need WavCaps, but WAVCAPS does not name a copy of it. {_ADVICE}")
    download_dcase_list(root)
    return Survey()


def prepare_wavcaps(
    root: Path, data_root: Path, held_out: Sequence[Path], encoding: str | None = None, max_seconds: float = MAX_SECONDS
) -> dict[str, int]:
    """Write the data directory `wavcaps_<source>` for each source whose JSON file and audio are there.

    Args:
        root: The copy of WavCaps.
        data_root: The folder for the data directories.
        held_out: Tables whose recordings are left out. Those on DCASE's list are always left out.
        encoding: The encoding of a held-out table that is not UTF-8.
        max_seconds: Longer clips are left out.

    Returns:
        The number of clips in each directory.

    Raises:
        AacError: if no source is there, a file is malformed, or DCASE's list is needed and missing.
    """
    if not root.is_dir():
        raise AacError(f"{root}: no such folder")
    files, counts = audio_files(root), dict[str, int]()
    for source, (folder, name) in SOURCES.items():
        audio = {path.stem: path for path in files if {folder, f"{folder}_flac"} & {*path.parts[len(root.parts) :]}}
        if audio and (table := _find(root, name)):
            tables = [*held_out, *download_dcase_list(root)] if source == "freesound" else held_out
            unwanted = read_held_out(tables, encoding, by_name=False)
            counts |= _prepare(source, table, audio, data_root / f"wavcaps_{source}", unwanted, max_seconds)
        else:
            log_unlisted(root, (path.name for path in audio.values()), f"audio file(s) of {folder}, without {name}")
    if not counts:
        raise AacError(f"{root}: no source has both its JSON file and its audio here. {_ADVICE}")
    return counts


def _find(root: Path, name: str) -> Path | None:
    """Find a file by name, at most three folders below `root`."""
    return next((path for depth in range(4) for path in sorted(root.glob("*/" * depth + name))), None)


def _prepare(
    source: str, table: Path, audio: dict[str, Path], data_dir: Path, held_out: HeldOut, max_seconds: float
) -> dict[str, int]:
    """Write the data directory of one source. `audio` maps its ids to its files."""
    clips, dropped = dict[str, tuple[Clip, list[Origin]]](), Counter[str]()
    unlisted = dict(audio)
    for number, record in enumerate(entry(parse_json(table.read_bytes(), table), "data", list, str(table)), 1):
        where = f"{table}, entry {number}"
        key = str(entry(record, "id", object, where)).removesuffix(".wav")  # as AudioSet's have
        unlisted.pop(key, None)
        captions, origins = captions_in([entry(record, "caption", object, where)], where), _origins(source, key, where)
        try:
            seconds = float(str(entry(record, "duration", object, where)))
        except ValueError as error:
            raise AacError(f"{where}: its duration is no number") from error
        causes = {
            f"are over {max_seconds:g} s": seconds > max_seconds,
            "have no caption": not captions,
            "lack their audio": key not in audio,
            "repeat an id": key in clips,
        }
        if cause := next(filter(causes.get, causes), None):
            dropped[cause] += 1
        else:
            path = audio[key]
            clips[key] = Clip(clip_id(path.name, f"wavcaps_{source}"), path, path.name, captions), origins
    log_unlisted(table, (path.name for path in unlisted.values()))
    return held_out.write_the_rest(data_dir, clips.values(), [f"{n:,} clips {cause}" for cause, n in dropped.items()])


def _origins(source: str, key: str, where: str) -> list[Origin]:
    """Return the YouTube or Freesound id of a WavCaps clip. The other sources have none."""
    if source == "audioset" and (video := re.fullmatch(f"Y({YOUTUBE_ID})", key)):
        return [("youtube", video[1])]
    if source == "freesound" and (origins := freesound_origin(key)):
        return origins
    if source in ("audioset", "freesound"):
        raise AacError(f"{where}: {key!r} is no id of {SOURCES[source][0]}, so a leak of this clip would go unseen")
    return []
