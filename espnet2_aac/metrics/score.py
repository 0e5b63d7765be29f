"""Scoring anyone's CSV, alone or against a baseline's.

A system's CSV joined to its references by file name.

Scoring captions that are in memory.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from espnet2_aac.data.audio_files import ExcerptIndex, NameIndex
from espnet2_aac.data.captions import (
    MAX_CAPTION_CHARACTERS,
    Captioned,
    lack_spaces,
    normalize_caption,
    read_candidates,
    read_references,
)
from espnet2_aac.data.datadir import read_caption_file, read_data_dir, read_mapping
from espnet2_aac.data.formats import Record, versioned
from espnet2_aac.data.tables import NoHeader
from espnet2_aac.errors import AacError, listing
from espnet2_aac.metrics.catalog import require_available, resolve_names
from espnet2_aac.metrics.statistics import difference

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


def score_csv(
    candidates: Path,
    references: Path,
    metrics: Sequence[str] = (),
    baseline: Path | None = None,
    encoding: str | None = None,
) -> Record:
    wanted = resolve_names(metrics)
    outputs = [(path, read_candidates(path, encoding)) for path in (candidates, baseline) if path is not None]
    rows = references_for([row.name for row in outputs[0][1]], references, encoding)
    rows = sorted(rows, key=lambda row: row.name)  # so that their order cannot move an interval
    names, texts = [row.name for row in rows], [row.captions for row in rows]
    systems = [join_candidates(names, output, path) for path, output in outputs]
    if lack_spaces(text for captions in texts for text in captions):
        logger.warning(
            "%s: the metrics count words between spaces, and these captions have none. "
            "Split the candidates and the references into words first",
            references,
        )
    require_available(wanted)

    from espnet2_aac.metrics.evaluate import evaluate  # slow to import, so after every quick refusal

    system, *others = (evaluate(names, captions, texts, wanted) for captions in systems)
    record = system.to_record()
    for other in others:
        record["comparison"] = {
            name: {"baseline": theirs.value, **asdict(difference(system.metrics[name], theirs, len(names)))}
            for name, theirs in other.metrics.items()
            if name in system.metrics
        }
    return versioned("scores", record)


def score_captions(
    candidates: Sequence[str], references: Sequence[Sequence[str]], metrics: Sequence[str] = ()
) -> Record:
    """What `scores.json` holds, with each metric as a fraction. `per_clip` is a list.

    Args:
        candidates: a caption for each clip.
        references: each clip's list of captions.
        metrics: exactly these, and a missing one is an error. By default, all that can be computed.
    """
    _require_texts(candidates, "candidates")
    if not isinstance(references, list | tuple) or len(references) != len(candidates):
        raise AacError(f"references must be a list with an entry for each of the {len(candidates)} candidates")
    for index, texts in enumerate(references):
        _require_texts(texts, f"references[{index}]")
        if not all(map(normalize_caption, texts)):
            raise AacError(f"references[{index}] has a caption without a word")
    wanted = resolve_names(metrics.split() if isinstance(metrics, str) else metrics)

    from espnet2_aac.metrics.evaluate import evaluate  # slow to import

    record = evaluate(list(map(str, range(len(candidates)))), candidates, references, wanted).to_record()
    return record | {"per_clip": list(record["per_clip"].values())}


def _require_texts(texts: object, name: str) -> None:
    if not isinstance(texts, list | tuple) or not texts or not all(isinstance(text, str) for text in texts):
        raise AacError(f"{name} must be a list of one or more texts")
    if max(map(len, texts)) > MAX_CAPTION_CHARACTERS:
        raise AacError(f"{name} has a caption of over {MAX_CAPTION_CHARACTERS} characters")
