"""Downloads and prepares Clotho v2.1 (Drossos, Lipping and Virtanen, 2020): clips of 15 to 30 s with five captions.

DCASE calls its `evaluation` split "development-testing", and its captionless `test` split "evaluation".
"""

import logging
from collections.abc import Mapping
from pathlib import Path

from espnet2_aac.corpora import Survey, write_corpus_dir
from espnet2_aac.corpora.table import find_clips
from espnet2_aac.data.audio_files import audio_files
from espnet2_aac.data.captions import Captioned, read_references
from espnet2_aac.data.datadir import Clip
from espnet2_aac.data.tables import read_table
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained.download import Remote, download, download_and_unpack, remote_size

logger = logging.getLogger(__name__)

CLIPS = {"development": 3839, "validation": 1045, "evaluation": 1045, "test": 1043}
_MEAN_SECONDS = 22.5
_BASES = ("", "CLOTHO_v2.1")
_MD5 = {
    "clotho_audio_development.7z": "c8b05bc7acdb13895bb3c6a29608667e",
    "clotho_audio_validation.7z": "7dba730be08bada48bd15dc4e668df59",
    "clotho_audio_evaluation.7z": "4569624ccadf96223f19cb59fe4f849f",
    "clotho_audio_test.7z": "9b3fe72560a621641ff4351ba1154349",
    "clotho_captions_development.csv": "d4090b39ce9f2491908eebf4d5b09bae",
    "clotho_captions_validation.csv": "5879e023032b22a2c930aaa0528bead4",
    "clotho_captions_evaluation.csv": "1b16b9e57cf7bdb7f13a13802aeb57e2",
    "clotho_metadata_development.csv": "170d20935ecfdf161ce1bb154118cda5",
    "clotho_metadata_validation.csv": "2e010427c56b1ce6008b0f03f41048ce",
    "clotho_metadata_evaluation.csv": "13946f054d4e1bf48079813aac61bf77",
    "clotho_metadata_test.csv": "52f8ad01c229a310a0ff8043df480e21",
}
REMOTES = {
    name: Remote(
        f"https://zenodo.org/record/{3865658 if '_test.' in name else 4783391}/files/{name}?download=1", f"md5:{md5}"
    )
    for name, md5 in _MD5.items()
}


def download_clotho(root: Path, remotes: Mapping[str, Remote] = REMOTES) -> None:
    """Download and unpack the splits that `root` lacks.

    Raises:
        AacError: if a split cannot be downloaded. The test split may fail, since only a submission needs it.
    """
    for split in CLIPS:
        table, audio = _table_name(split), f"clotho_audio_{split}"
        try:
            download(remotes[table], root / table)
            download_and_unpack(remotes[f"{audio}.7z"], root / f"{audio}.7z", root / audio)
        except AacError as error:
            if split != "test":
                raise
            logger.warning("Going on without Clotho's test split, which only stage 14 needs: %s", error)


def survey_clotho(root: Path, downloading: bool) -> Survey:
    """Check the copy of Clotho in `root` and count its clips or, if `downloading`, ask how large the download is."""
    survey = Survey()
    for split, count in CLIPS.items():
        try:
            if not downloading:
                count = len(_read_split(root, split))
            elif split != "test" and not (root / f"clotho_audio_{split}").is_dir():
                # Unpacked, the audio is about twice its archive.
                survey.download_bytes += 3 * remote_size(REMOTES[f"clotho_audio_{split}.7z"].url)
        except AacError as error:
            advice = "Get Clotho v2.1 from https://zenodo.org/record/4783391, unpack it, and set CLOTHO to its folder"
            survey.problems.append(f"{error}. {advice}")
            if downloading or not root.is_dir():
                return Survey(survey.problems, sets={f"clotho_{s}": (n, _MEAN_SECONDS) for s, n in CLIPS.items()})
        survey.sets[f"clotho_{split}"] = (count, _MEAN_SECONDS)
    return survey


def prepare_clotho(root: Path, data_root: Path) -> dict[str, int]:
    """Write the data directory `clotho_<split>` in `data_root` for each split of the copy in `root`.

    Returns:
        The number of clips in each directory.

    Raises:
        AacError: if a table or an audio file is missing.
    """
    splits = {split: clips for split in CLIPS if (clips := _read_split(root, split))}
    for split, clips in splits.items():
        write_corpus_dir(data_root / f"clotho_{split}", clips, partial_notes(split, len(clips)))
    return {f"clotho_{split}": len(clips) for split, clips in splits.items()}


def partial_notes(split: str, clips: int) -> list[str]:
    """Return the note that results must state if a split has another number of clips than the published one."""
    return [f"Clotho {split} has {clips:,} clips here, not {CLIPS[split]:,}."] if clips != CLIPS[split] else []


def find_table(root: Path, name: str) -> Path:
    """Find one of Clotho's CSV files in any of the usual layouts, and refuse a copy that lacks it."""
    for path in (root / base / folder / name for base in _BASES for folder in ("", "clotho_csv_files")):
        if path.is_file():
            return path
    raise AacError(f"{root}: no {name}" if root.is_dir() else f"{root}: no such folder")


def _table_name(split: str) -> str:
    """Return the name of the CSV file that lists a split's clips."""
    return "clotho_metadata_test.csv" if split == "test" else f"clotho_captions_{split}.csv"


def _read_split(root: Path, split: str) -> list[Clip]:
    """Read a split's clips from any of the usual layouts. The optional test split gives none if it is absent."""
    if not root.is_dir():
        raise AacError(f"{root}: no such folder")
    named = f"clotho_audio_{split}"
    layouts = (split, f"{named}/{split}", f"{named}/{named}", named, f"clotho_audio_files/{split}")
    audio = next(filter(Path.is_dir, (root / base / name for base in _BASES for name in layouts)), None)
    if split == "test" and audio is None:
        return []
    if audio is None:
        raise AacError(f"{root}: no folder of {split} audio, such as {split}/ or {named}/")
    rows = _test_rows(root, audio) if split == "test" else read_references(find_table(root, _table_name(split)))
    return find_clips(rows, audio, split)


def _test_rows(root: Path, audio: Path) -> list[Captioned]:
    """List the captionless test clips from their metadata, or else from the folder of audio."""
    try:
        table = find_table(root, _table_name("test"))
    except AacError:
        return [Captioned(path.name, (), str(audio)) for path in audio_files(audio)]
    rows = read_table(table, lambda columns: "file_name" in columns, "the column file_name", "ISO-8859-1")
    return [Captioned(row.cells["file_name"], (), row.where) for row in rows]
