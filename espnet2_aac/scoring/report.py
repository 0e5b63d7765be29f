"""A static page for error analysis: each clip's audio, references and candidates, for one system or two."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader

from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.fileio.atomic import write_text
from espnet2_aac.fileio.datadir import Clip
from espnet2_aac.fileio.formats import Record
from espnet2_aac.scoring.catalog import label, shown
from espnet2_aac.scoring.cider import CiderD
from espnet2_aac.scoring.report_audio import copied_audio, href, linked_audio
from espnet2_aac.scoring.statistics import Difference
from espnet2_aac.scoring.tables import span
from espnet2_aac.scoring.words import Vocabulary

_CLIP_SCORES = ("spider_fl", "spider", "cider_d", "fense", "meteor", "rouge_l", "sound_f1", "bleu_1")
_MOST_COLUMNS = 4

type Lists = Sequence[Sequence[Hypothesis]]  # each clip's candidates, best first


@dataclass(frozen=True)
class Baseline:
    """A second system on the same clips."""

    lists: Lists
    scores: Record
    differences: Mapping[str, Difference]  # the first system's score less this one's, by metric


def write_report(
    path: Path,
    title: str,
    clips: Sequence[Clip],
    lists: Lists,
    scores: Record,
    departures: Sequence[str],
    curves: Path | None,
    *,
    audio: bool = True,
    notes_heading: str = "Departures from the paper",
    baseline: Baseline | None = None,
    copy_audio: bool = False,
) -> None:
    """`departures` are listed under `notes_heading`. Without `audio`, the clips' paths are not looked at."""
    systems = [(lists, scores), *([(baseline.lists, baseline.scores)] if baseline else [])]
    metrics = [name for name in _CLIP_SCORES if all(record.get(name) is not None for _, record in systems)]
    metrics = metrics if baseline else metrics[:_MOST_COLUMNS]
    links = (copied_audio if copy_audio else linked_audio)(clips, path) if audio else [None] * len(clips)
    cider = CiderD([clip.captions for clip in clips]) if len(clips) > 1 else None
    captions = [nbest[0].text for own, _ in systems for nbest in own]
    vocabulary = Vocabulary([*(text for clip in clips for text in clip.captions), *captions])

    def system(own: Lists, record: Record) -> Record:
        scorers = list(dict.fromkeys(name for nbest in own for found in nbest for name in found.scores))
        results = [
            {
                "scores": [record["per_clip"][clip.name][name] for name in metrics],
                "candidates": _candidates(nbest, scorers, cider, clip.captions),
                **asdict(vocabulary.errors(nbest[0].text, clip.captions)),
            }
            for clip, nbest in zip(clips, own, strict=True)
        ]
        return {"scorers": scorers, "results": results}

    data = {
        "metrics": [label(name) for name in metrics],
        "clips": [
            {"name": clip.name, "audio": link, "references": clip.captions}
            for clip, link in zip(clips, links, strict=True)
        ],
        "systems": [system(*pair) for pair in systems],
    }
    environment = Environment(loader=PackageLoader("espnet2_aac.scoring"), autoescape=True)
    page = environment.get_template("report.html").render(
        title=title,
        totals=_totals(scores, baseline),
        data=data,
        audio=audio,
        unplayable=links.count(None),
        notes=departures,
        notes_heading=notes_heading,
        curves=href(curves, path) if curves else None,
    )
    write_text(path, page)


def _candidates(
    nbest: Sequence[Hypothesis], scorers: Sequence[str], cider: CiderD | None, references: Sequence[str]
) -> list[list[object]]:
    """Lists, since 50,000 records would repeat their keys: text, fluent, count, CIDEr-D, score, the scorers'."""
    qualities = cider.scores((found.text for found in nbest), references) if cider else [None] * len(nbest)
    return [
        [found.text, found.fluent, found.count]
        + [value and round(value, 5) for value in (quality, found.score, *map(found.scores.get, scorers))]
        for found, quality in zip(nbest, qualities, strict=True)
    ]


def _totals(scores: Record, baseline: Baseline | None) -> list[tuple[str, str, str]]:
    """Each metric's label, a figure, and a remark on it."""
    if baseline is None:
        return [(label(n), shown(n, scores[n]), span(n, *ends)) for n, ends in scores["confidence_intervals"].items()]
    return [
        (
            f"{label(name)}: {shown(name, scores[name])} against {shown(name, baseline.scores[name])}",
            shown(name, change.value, "+"),
            span(name, change.low, change.high, "+"),
        )
        for name, change in baseline.differences.items()
    ]
