"""Scoring anyone's CSV, alone or against a baseline's."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from espnet2_aac.fileio.captions import read_candidates
from espnet2_aac.fileio.formats import Record, versioned
from espnet2_aac.scoring.catalog import require_available, resolve_names
from espnet2_aac.scoring.join import join_candidates, references_for
from espnet2_aac.scoring.statistics import difference
from espnet2_aac.text import lack_spaces

logger = logging.getLogger(__name__)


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

    from espnet2_aac.scoring.metrics import evaluate  # slow to import, so after every quick refusal

    system, *others = (evaluate(names, captions, texts, wanted) for captions in systems)
    record = system.to_record()
    for other in others:
        record["comparison"] = {
            name: {"baseline": theirs.value, **asdict(difference(system.metrics[name], theirs, len(names)))}
            for name, theirs in other.metrics.items()
            if name in system.metrics
        }
    return versioned("scores", record)
