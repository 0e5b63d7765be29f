"""WavCaps (Mei et al., 2023): 400,000 clips from four sources, each with one caption that ChatGPT made of its text.

It holds most of Clotho's recordings and many of AudioCaps', so it is read only together with the tables of the
held-out sets. Users bring their own copy, which may be partial.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.corpora.held_out import YOUTUBE_ID, HeldOut, Origin, freesound_origin, read_held_out
from espnet2_aac.corpora.table import captions_in, entry
from espnet2_aac.data.audio_files import audio_files
from espnet2_aac.data.datadir import Clip, clip_id
from espnet2_aac.data.formats import parse_json
from espnet2_aac.errors import AacError

MAX_SECONDS = 30.0  # as long as Clotho's longest, and about what the paper's model takes
# A set's name, and its source's folder and JSON file.
SOURCES = {
    "audioset": ("AudioSet_SL", "as_final.json"),
    "bbc": ("BBC_Sound_Effects", "bbc_final.json"),
    "freesound": ("FreeSound", "fsd_final.json"),
    "soundbible": ("SoundBible", "sb_final.json"),
}
_ADVICE = (
    "A copy of WavCaps has json_files/SoundBible/sb_final.json, and that source's audio anywhere below a folder "
    f"SoundBible or SoundBible_flac; and so for any of {', '.join(folder for folder, _ in SOURCES.values())}"
)


def prepare_wavcaps(
    root: Path, data_root: Path, held_out: Sequence[Path], encoding: str | None = None, max_seconds: float = MAX_SECONDS
) -> dict[str, int]:
    """Write `wavcaps_<source>` for each source whose JSON file and audio are there."""
    if not root.is_dir():
        raise AacError(f"{root}: no such folder")
    unwanted, files = read_held_out(held_out, encoding, by_name=False), audio_files(root)
    counts: dict[str, int] = {}
    for source, (folder, name) in SOURCES.items():
        table = next((path for depth in ("", "*/", "*/*/", "*/*/*/") for path in sorted(root.glob(depth + name))), None)
        audio = {path.stem: path for path in files if {folder, f"{folder}_flac"} & {*path.parts[len(root.parts) :]}}
        if table and audio:
            counts |= _prepare(source, table, audio, data_root / f"wavcaps_{source}", unwanted, max_seconds)
    if not counts:
        raise AacError(f"{root}: no source has both its JSON file and its audio here. {_ADVICE}")
    return counts


def _prepare(
    source: str, table: Path, audio: dict[str, Path], data_dir: Path, held_out: HeldOut, max_seconds: float
) -> dict[str, int]:
    clips, dropped = dict[str, tuple[Clip, list[Origin]]](), Counter[str]()
    for number, record in enumerate(entry(parse_json(table.read_bytes(), table), "data", list, str(table)), 1):
        where = f"{table}, entry {number}"
        key = str(entry(record, "id", object, where)).removesuffix(".wav")  # as AudioSet's have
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
            clips[key] = (
                Clip(clip_id(audio[key].name, f"wavcaps_{source}"), audio[key], audio[key].name, captions),
                origins,
            )
    return held_out.write_the_rest(data_dir, clips.values(), [f"{n:,} clips {cause}" for cause, n in dropped.items()])


def _origins(source: str, key: str, where: str) -> list[Origin]:
    if source == "audioset" and (video := re.fullmatch(f"Y({YOUTUBE_ID})", key)):
        return [("youtube", video[1])]
    if source == "freesound" and (origins := freesound_origin(key)):
        return origins
    if source in ("audioset", "freesound"):
        raise AacError(f"{where}: {key!r} is no id of {SOURCES[source][0]}, so a leak of this clip would go unseen")
    return []
