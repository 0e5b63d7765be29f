"""A system's CSV joined to its references by file name."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from espnet2_aac.errors import AacError, listing
from espnet2_aac.fileio.captions import Captioned, read_candidates, read_references
from espnet2_aac.fileio.datadir import read_caption_file, read_data_dir, read_mapping
from espnet2_aac.fileio.names import ExcerptIndex, NameIndex
from espnet2_aac.fileio.tables import NoHeader

logger = logging.getLogger(__name__)

_MOST_LISTED = 30


def references_for(candidates: Sequence[str], path: Path, encoding: str | None = None) -> list[Captioned]:
    """Those of a table, a data directory or a Kaldi `text`. A clip with two names gets the one of `candidates`."""
    if path.is_dir():
        rows = [Captioned(clip.name, clip.captions, str(path)) for clip in read_data_dir(path)]
        if not rows[0].captions:
            raise AacError(f"{path}: has no captions to score against")
        return rows
    try:
        rows, excerpts = read_references(path, encoding), ExcerptIndex(candidates)
        other_names = [excerpts.find(row.excerpt) if row.excerpt else None for row in rows]
    except NoHeader:
        if path.suffix.lower() in (".csv", ".tsv") or not (captions := read_caption_file(path, encoding)):
            raise
        logger.info("%s has no header, so its lines are read as Kaldi's: <id> <caption>", path)
        rows = [Captioned(key, tuple(texts), str(path)) for key, texts in captions.items()]
        file_names = read_mapping(table) if (table := path.with_name("utt2name")).is_file() else {}
        other_names = [file_names.get(row.name) for row in rows]
    index = NameIndex(row.name for row in rows)
    joined = set(map(index.find, candidates))
    return [
        replace(row, name=other) if other and row.name not in joined else row
        for row, other in zip(rows, other_names, strict=True)
    ]


def candidates_for(names: Sequence[str], path: Path) -> list[str]:
    return join_candidates(names, read_candidates(path), path)


def join_candidates(names: Sequence[str], rows: Sequence[Captioned], path: Path) -> list[str]:
    """The caption of each name, in that order. Each must be there exactly once, and nothing else."""
    index = NameIndex(names)
    matched = [index.find(row.name) for row in rows]
    counts = Counter(matched)
    problems = {
        "missing": [name for name in names if not counts[name]],
        "extra": [row.name for row, name in zip(rows, matched, strict=True) if name is None],
        "doubled": [name for name in names if counts[name] > 1],
    }
    if lines := [f"  {len(found)} {kind}: {listing(found, _MOST_LISTED)}" for kind, found in problems.items() if found]:
        raise AacError(
            "\n".join([f"{path}: does not have exactly one caption for each of the {len(names)} files", *lines])
        )
    captions = {name: row.captions[0] for row, name in zip(rows, matched, strict=True)}
    return [captions[name] for name in names]
