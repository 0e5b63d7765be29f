"""Several systems in one table and one plot, each compared with the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.data.atomic import write_text
from espnet2_aac.metrics.catalog import LABELS, label, shown
from espnet2_aac.metrics.score import Evaluation
from espnet2_aac.metrics.statistics import difference, interval
from espnet2_aac.reports import compare
from espnet2_aac.reports.plots import write_plot
from espnet2_aac.reports.tables import markdown_table, span

_HEADLINES = ("spider_fl", "spider", "cider_d", *LABELS)  # the first that was computed
_PLAIN_COLUMNS = ("meteor", "cider_d", "spice", "spider", "fense")


@dataclass(frozen=True)
class Row:
    name: str
    evaluation: Evaluation | None  # None: not run
    weights: dict[str, float] | None


def write_ablation(table: Path, plot: Path, title: str, rows: Sequence[Row], notes: Sequence[str]) -> None:
    done = {row.name: row.evaluation.metrics for row in rows if row.evaluation}
    full, clips = done[rows[0].name], len(rows[0].evaluation.captions.names if rows[0].evaluation else ())
    everywhere = [name for name in full if all(name in metrics for metrics in done.values())]
    headline = next(name for name in _HEADLINES if name in everywhere)
    compared = [name for name in (headline, "sound_f1") if name in everywhere]
    plain = [name for name in _PLAIN_COLUMNS if name in everywhere and name != headline]
    changes = {(row, name): difference(done[row][name], full[name], clips) for row in done for name in compared}

    lines = [["System", "Weights", *map(label, plain), *(t for name in compared for t in (label(name), "Difference"))]]
    for row in rows:
        cells = [row.name, " / ".join(f"{weight:g}" for weight in row.weights.values()) if row.weights else ""]
        if metrics := done.get(row.name):
            cells += [shown(name, metrics[name].value) for name in plain]
            for name in compared:
                change = changes[row.name, name]
                cells.append(f"{shown(name, metrics[name].value)} ({span(name, *interval(metrics[name], clips))})")
                paired = f"{shown(name, change.value, '+')} ({span(name, change.low, change.high, '+')})"
                cells.append("" if row is rows[0] else paired)
        else:
            cells.append("not run")
        lines.append(cells)

    points = {row: {headline: compare.Cell(0, None, [], changes[row, headline])} for row in done}
    drawn = [compare.Row(row, [], 1, row == rows[0].name, False, {}, True, points[row], []) for row in done]
    write_plot([compare.Table(title, clips, [headline], {}, drawn, [])], plot)
    method = (
        f"{clips} clips; scores in percent, with 95 % bootstrap intervals. Differences are paired, from the first row."
    )
    bullets = "\n".join(f"- {note}" for note in [method, *notes])
    write_text(table, f"# Ablation of {title}\n\n{markdown_table(lines)}\n\n{bullets}\n\n![Differences]({plot.name})\n")
