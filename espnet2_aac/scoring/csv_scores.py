"""Scoring anyone's CSV, alone or against a baseline's."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.captions import Captioned, read_references
from espnet2_aac.fileio.datadir import Clip, read_data_dir
from espnet2_aac.fileio.formats import Record, versioned
from espnet2_aac.scoring.catalog import require_available, resolve_names
from espnet2_aac.scoring.join import candidates_for
from espnet2_aac.scoring.statistics import difference


def score_csv(candidates: Path, references: Path, metrics: Sequence[str] = (), baseline: Path | None = None) -> Record:
    wanted = resolve_names(metrics)
    rows: Sequence[Clip | Captioned] = read_data_dir(references) if references.is_dir() else read_references(references)
    if not rows[0].captions:
        raise AacError(f"{references}: has no captions to score against")
    rows = sorted(rows, key=lambda row: row.name)  # so that their order cannot move an interval
    names, texts = [row.name for row in rows], [row.captions for row in rows]
    systems = [candidates_for(names, path) for path in (candidates, baseline) if path is not None]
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
