"""AudioCaps (Kim, Kim, Lee and Kim, 2019): 10 s clips from YouTube, with one training caption each.

Its audio cannot be downloaded by a script, so users bring their own copy, and every copy lacks some clips.
"""

import logging
from collections import defaultdict
from pathlib import Path

from espnet2_aac.corpora.survey import Survey
from espnet2_aac.errors import AacError
from espnet2_aac.fileio.captions import clean_caption
from espnet2_aac.fileio.datadir import Clip, clip_id, write_data_dir
from espnet2_aac.fileio.folders import audio_files
from espnet2_aac.fileio.tables import read_table

logger = logging.getLogger(__name__)

MIN_WORDS = 6
_COLUMNS = {"youtube_id", "start_time", "caption"}
_ADVICE = (
    "AUDIOCAPS names a folder with train.csv (from https://github.com/cdjkim/audiocaps) and, anywhere below, "
    "your copy of the audio as <id>.wav, Y<id>.wav or <id>_<start>.flac"
)


def survey_audiocaps(root: Path | None) -> Survey:
    if root is None:
        return Survey([f"these settings need AudioCaps, but AUDIOCAPS is not set. {_ADVICE}"])
    try:
        return Survey(sets={"audiocaps_train": (len(_read(root)[0]), 10.0)})
    except AacError as error:
        return Survey([str(error)])


def prepare_audiocaps(root: Path, data_root: Path) -> dict[str, int]:
    """Write `audiocaps_train`, from the captions of at least 6 words whose audio is there."""
    clips, missing, short = _read(root)
    logger.info("AudioCaps: %d captions under %d words dropped; %d more lack their audio", short, MIN_WORDS, missing)
    note = f"AudioCaps lacks the audio of {missing:,} clips here; {len(clips):,} are used (the authors had 35,000)."
    write_data_dir(data_root / "audiocaps_train", clips, [note] if missing else [])
    return {"audiocaps_train": len(clips)}


def _read(root: Path) -> tuple[list[Clip], int, int]:
    """The usable clips, how many lack audio, and how many captions are too short."""
    table = next((path for depth in ("", "*/", "*/*/") for path in sorted(root.glob(f"{depth}train.csv"))), None)
    if table is None:
        raise AacError(f"{root}: no train.csv. {_ADVICE}")
    captions: dict[tuple[str, str], list[str]] = defaultdict(list)
    short = 0
    for row in read_table(table, _COLUMNS.issubset, "the columns youtube_id, start_time and caption"):
        caption = clean_caption(row.cells["caption"], row.where)
        if len(caption.split()) < MIN_WORDS:
            short += 1
        else:
            captions[row.cells["youtube_id"].strip(), row.cells["start_time"].strip()].append(caption)

    files = {path.stem: path for path in audio_files(root)}
    clips = []
    for (video, start), texts in captions.items():
        stems = (f"{video}_{start}", f"Y{video}_{start}", video, f"Y{video}")
        if path := next((files[stem] for stem in stems if stem in files), None):
            clips.append(Clip(clip_id(f"{video}_{start}", "audiocaps"), path, path.name, tuple(texts)))
    if not clips:
        raise AacError(f"{root}: no audio for any of the {len(captions):,} clips of {table.name}. {_ADVICE}")
    return clips, len(captions) - len(clips), short
