"""Each scorer's values for a set's n-best lists, stored so that other weights cost nothing."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from espnet2_aac.decode import SCORERS
from espnet2_aac.decode.scorers import Candidates
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.fingerprint import digest, signature
from espnet2_aac.pipeline import Pipeline
from espnet2_aac.progress import progress

_CLIPS_AT_ONCE = 64


def scorer_identity(pipeline: Pipeline, name: str) -> object:
    """All that its values depend on, beside the lists. It loads no model."""
    if name != "encoder":
        return signature(pipeline.config.scorers_conf.get(name, {})), SCORERS.source_digest(name)
    embedders = [signature(pipeline.config.embedder or asdict(card)["embedder"]) for card in pipeline.cards]
    return embedders if len(embedders) > 1 else embedders[0]


def stored_scores(
    pipeline: Pipeline, name: str, clips: Sequence[Candidates], folder: Path, lists_digest: str
) -> list[list[float]]:
    path, key = folder / f"{digest(name)}.json", digest(lists_digest, scorer_identity(pipeline, name))
    stored = formats.load_if_whole("candidate_scores", path)
    if stored is None or stored["key"] != key:
        parts = progress(list(itertools.batched(clips, _CLIPS_AT_ONCE)), name)
        stored = {"scorer": name, "key": key, "values": [row for part in parts for row in pipeline.score(name, part)]}
        formats.save_lines("candidate_scores", path, [stored])
    return stored["values"]
