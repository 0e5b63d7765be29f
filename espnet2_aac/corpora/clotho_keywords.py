"""Prepares Clotho's real captions without its audio: a clip's features are the keywords that it has on Freesound.

Each keyword becomes one row of features, its sentence embedding. Scores on this data cannot be compared with those of
a system that listens.
"""

import itertools
import random
import re
from collections.abc import Mapping
from pathlib import Path

from espnet2_aac.cache.keys import digest, signature
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.corpora import Survey, replacing
from espnet2_aac.corpora.clotho import REMOTES, find_table, partial_notes
from espnet2_aac.data.audio_files import NameIndex
from espnet2_aac.data.captions import Captioned, read_references
from espnet2_aac.data.datadir import FEATURE_DIR_FILES, Clip, clip_id, write_feature_dir, write_table
from espnet2_aac.data.tables import read_table
from espnet2_aac.errors import AacError, closest
from espnet2_aac.pretrained.download import Remote, download
from espnet2_aac.text_models import EMBEDDERS, choose_embedder

SPLITS = ("development", "validation", "evaluation")
TABLES = [f"clotho_{kind}_{split}.csv" for split in SPLITS for kind in ("captions", "metadata")]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

_MOST_KEYWORDS = 24
_SCALE = 10  # an embedding has the length 1, and the model's layers start out expecting values near 1
_DOES_NOT_LISTEN = (
    "The model reads each clip's Freesound keywords and hears no audio, "
    "so its scores compare with those of no system that listens."
)
_SHUFFLED = "A control: the keywords are shuffled between the clips of each split."

type Tagged = tuple[Captioned, tuple[str, ...]]  # a clip, and its keywords


def download_clotho_keywords(root: Path, remotes: Mapping[str, Remote] = REMOTES) -> None:
    """Download Clotho's six tables of captions and metadata into `root`."""
    for name in TABLES:
        download(remotes[name], root / name)


def survey_clotho_keywords(root: Path, downloading: bool) -> Survey:
    """Check that `root` has Clotho's tables of captions and metadata, unless they are to be downloaded."""
    try:
        for split in () if downloading else SPLITS:
            read_split(root, split)
    except AacError as error:
        return Survey([f"{error}. Set CLOTHO to a folder with the CSV files of https://zenodo.org/record/4783391"])
    return Survey()


def prepare_clotho_keywords(
    root: Path, data_root: Path, embedder: str = EMBEDDER, shuffle: bool = False
) -> dict[str, int]:
    """Write the data directory `keywords_<split>` for each split, unless it is current.

    Args:
        root: A folder with Clotho's tables.
        data_root: The folder for the data directories.
        embedder: The model that embeds the keywords.
        shuffle: Give each clip another clip's keywords, as a control.

    Returns:
        The number of clips in each directory.

    Raises:
        AacError: if a table is missing or malformed, or a directory holds a person's own work.
    """
    counts, embed, (name, conf) = {}, None, choose_embedder(embedder)
    for split in SPLITS:
        rows, keywords = map(list, zip(*read_split(root, split), strict=True))
        if shuffle:
            random.Random(0).shuffle(keywords)
        folder = (data_root / f"keywords_{split}").absolute()
        notes = [_DOES_NOT_LISTEN, *([_SHUFFLED] if shuffle else []), *partial_notes(split, len(rows))]
        clips = [Clip(clip_id(row.name, split), folder, row.name, row.captions) for row in rows]
        key = digest(folder, [(c.name, c.captions) for c in clips], keywords, notes, name, signature(conf))
        stamp = Stamp(folder, "keywords", key, ("keywords", *FEATURE_DIR_FILES))
        if not stamp.is_current():
            embed = embed or EMBEDDERS.build(name, conf, "cpu")
            words = sorted(set(itertools.chain(*keywords)))
            vectors, place = _SCALE * embed(words), {word: row for row, word in enumerate(words)}
            with replacing(stamp):
                write_table(folder / "keywords", zip((c.id for c in clips), map(";".join, keywords), strict=True))
                write_feature_dir(folder, clips, (vectors[[place[word] for word in tags]] for tags in keywords), notes)
        counts[folder.name] = len(clips)
    return counts


def read_split(root: Path, split: str) -> list[Tagged]:
    """Read each clip of a split with its captions and its keywords."""
    captions, metadata = (find_table(root, f"clotho_{kind}_{split}.csv") for kind in ("captions", "metadata"))
    expected, keywords = "the columns file_name and keywords", dict[str, tuple[str, ...]]()
    for row in read_table(metadata, {"file_name", "keywords"}.issubset, expected, "ISO-8859-1"):
        name, tags = row.cells["file_name"], split_keywords(row.cells["keywords"])
        if not tags:
            raise AacError(f"{row.where}: {name!r} has no keyword")
        if keywords.setdefault(name, tags) != tags:
            raise AacError(f"{row.where}: {name!r} is there twice, with other keywords")
    index, tagged = NameIndex(list(keywords)), []
    for clip in read_references(captions):
        if (found := clip.name if clip.name in keywords else index.find(clip.name)) is None:
            raise AacError(f"{clip.where}: {metadata.name} has no row for {clip.name!r}{closest(clip.name, keywords)}")
        tagged.append((clip, keywords[found]))
    return tagged


def split_keywords(cell: str) -> tuple[str, ...]:
    """Split a cell into distinct, normalised keywords: `Field-Recording;rain` gives `field recording` and `rain`."""
    keywords = (" ".join(re.findall(r"[^\W_]+", keyword.lower())) for keyword in cell.split(";"))
    return tuple(dict.fromkeys(filter(None, keywords)))[:_MOST_KEYWORDS]
