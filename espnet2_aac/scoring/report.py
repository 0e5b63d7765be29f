"""A static page on which one listens to each clip and reads its references and candidates."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader

from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.fileio.atomic import write_text
from espnet2_aac.fileio.datadir import Clip
from espnet2_aac.fileio.formats import Record
from espnet2_aac.scoring.catalog import label, shown
from espnet2_aac.scoring.tables import span

_CLIP_SCORES = ("spider_fl", "spider", "cider_d", "fense", "meteor", "rouge_l", "sound_f1", "bleu_1")
_MOST_COLUMNS = 4


def write_report(
    path: Path,
    title: str,
    clips: Sequence[Clip],
    lists: Sequence[Sequence[Hypothesis]],
    scores: Record,
    departures: Sequence[str],
    curves: Path | None,
) -> None:
    """Audio and curves are linked by relative paths, so the page needs no server and no network."""

    def href(target: Path) -> str:
        return "./" + quote(os.fsencode(os.path.relpath(target.resolve(), path.parent.resolve())))

    columns = [name for name in _CLIP_SCORES if scores.get(name) is not None][:_MOST_COLUMNS]
    rows = [
        {
            "name": clip.name,
            "audio": href(clip.path) + ("#t={},{}".format(*clip.span) if clip.span else ""),
            "references": clip.captions,
            "scores": [scores["per_clip"][clip.name][name] for name in columns],
            "candidates": [_rounded(asdict(hypothesis)) for hypothesis in nbest],
        }
        for clip, nbest in zip(clips, lists, strict=True)
    ]
    totals = [(label(n), shown(n, scores[n]), span(n, *ends)) for n, ends in scores["confidence_intervals"].items()]
    template = Environment(loader=PackageLoader("espnet2_aac.scoring"), autoescape=True).get_template("report.html")
    page = template.render(
        title=title,
        totals=totals,
        columns=[label(name) for name in columns],
        rows=rows,
        departures=departures,
        curves=href(curves) if curves else None,
    )
    write_text(path, page)


def _rounded(record: Record) -> Record:
    return {key: round(value, 3) if isinstance(value, float) else value for key, value in record.items()}
