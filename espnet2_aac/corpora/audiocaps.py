"""Prepares AudioCaps (Kim, Kim, Lee and Kim, 2019): 10 s clips from YouTube, with one training caption each.

Its audio cannot be downloaded by a script, so users bring their own copy, and every copy lacks some clips.
"""

import logging
import os
from pathlib import Path

from espnet2_aac.corpora import Survey, write_corpus_dir
from espnet2_aac.corpora.table import log_unlisted
from espnet2_aac.data.audio_files import ExcerptIndex, audio_files
from espnet2_aac.data.captions import read_references
from espnet2_aac.data.datadir import Clip, clip_id
from espnet2_aac.errors import AacError

logger = logging.getLogger(__name__)

MIN_WORDS = 6
_FIRST_VERSION_CAPTIONS = 49_838  # the second has 91,256
_ADVICE = (
    "AUDIOCAPS names a folder with train.csv (from https://github.com/cdjkim/audiocaps) and, anywhere below, "
    "your copy of the audio as <id>.wav, Y<id>.wav, <id>_<start>.flac, "
    "<id>_<start>_<end>.wav or <audiocap_id>/audio.wav"
)


def survey_audiocaps(root: Path | None) -> Survey:
    """Count the usable clips of a copy of AudioCaps, and refuse a faulty copy. None means that none was named."""
    if root is None:
        raise AacError(f"these settings need AudioCaps, but AUDIOCAPS is not set. {_ADVICE}")
    clips, _ = _read(root)
    return Survey(sets={"audiocaps_train": (len(clips), 10.0)})


def prepare_audiocaps(root: Path, data_root: Path, encoding: str | None = None) -> dict[str, int]:
    """Write the data directory `audiocaps_train` from the captions of at least 6 words whose audio is there.

    Args:
        root: A folder with `train.csv` and, anywhere below, the audio.
        data_root: The folder for the data directory.
        encoding: The encoding to use if the table is not UTF-8.

    Returns:
        The number of clips, under the directory's name.

    Raises:
        AacError: if the table is missing or malformed, or no clip has audio.
    """
    clips, notes = _read(root, encoding)
    write_corpus_dir(data_root / "audiocaps_train", clips, notes)
    return {"audiocaps_train": len(clips)}


def _read(root: Path, encoding: str | None = None) -> tuple[list[Clip], list[str]]:
    """Return the usable clips of `train.csv`, with their audio below `root`, and notes on how the copy differs."""
    table = next((path for depth in ("", "*/", "*/*/") for path in sorted(root.glob(f"{depth}train.csv"))), None)
    if table is None:
        raise AacError(f"{root}: no train.csv. {_ADVICE}")
    rows, paths = read_references(table, encoding), list(map(str, audio_files(root)))
    files, unlisted, clips, missing, short = ExcerptIndex(paths), set(paths), [], 0, 0
    for row in rows:
        if row.excerpt is None or row.excerpt.start_seconds is None:
            raise AacError(f"{row.where}: {row.name!r} needs a youtube_id, and a start_time that is a plain number")
        captions = tuple(caption for caption in row.captions if len(caption.split()) >= MIN_WORDS)
        short += len(row.captions) - len(captions)
        unlisted.discard(found := files.find(row.excerpt) or "")
        if captions and found:
            key, path = clip_id(f"{row.excerpt.video}_{row.excerpt.start}", "audiocaps"), Path(found)
            name = f"{path.parent.name}/{path.name}" if path.stem == "audio" else path.name
            clips.append(Clip(key, path, name, captions))
        elif captions:
            missing += 1
    if not clips:
        raise AacError(f"{root}: no audio for any of the {missing:,} clips of {table.name}. {_ADVICE}")
    log_unlisted(root, (os.path.relpath(path, root) for path in unlisted))
    logger.info("AudioCaps: %d captions under %d words dropped; %d more lack their audio", short, MIN_WORDS, missing)

    notes, total = [], sum(len(row.captions) for row in rows)
    if total > _FIRST_VERSION_CAPTIONS or table.parent.name == "dataset2.0":
        notes.append(
            f"AudioCaps is version 2 here, with {total:,} training captions; "
            f"the paper used version 1, with {_FIRST_VERSION_CAPTIONS:,}."
        )
    if missing:
        notes.append(
            f"AudioCaps lacks the audio of {missing:,} clips here; {len(clips):,} are used (the authors had 35,000)."
        )
    return clips, notes
