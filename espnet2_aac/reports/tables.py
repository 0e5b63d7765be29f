"""Scores as Markdown tables, which also read well on a terminal."""

import re
from collections.abc import Mapping, Sequence

from espnet2_aac.data.formats import Record
from espnet2_aac.metrics.catalog import by_reason, label, shown


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. Shorter rows end in empty cells."""
    rows = [[*row, *[""] * (len(rows[0]) - len(row))] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    padded.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def escaped(text: str) -> str:
    """Names from the user stay text in Markdown."""
    return re.sub(r"([\\`*<>\[\]])", r"\\\1", text)


def span(name: str, low: float, high: float, sign: str = "") -> str:
    return f"{shown(name, low, sign)} to {shown(name, high, sign)}"


def score_table(record: Record, paper: Mapping[str, float] | None = None) -> str:
    """A record of `scores.json`, with the paper's figures or the comparison with a baseline beside it."""
    compared = record.get("comparison")
    rows = [["Metric", "Score", "95 % interval"]]
    if paper:
        rows[0].append("Paper")
    if compared:
        rows[0] += ["Baseline", "Difference", "95 % interval", "p"]
    for name, bounds in record["confidence_intervals"].items():
        rows.append([label(name), shown(name, record[name]), span(name, *bounds)])
        if paper:
            rows[-1].append(shown(name, paper[name]) if name in paper else "")
        if compared and (change := compared.get(name)):
            rows[-1] += [shown(name, change["baseline"]), shown(name, change["value"], "+")]
            rows[-1] += [span(name, change["low"], change["high"], "+"), _p_value(change["p_value"])]
    notes = [f"{len(record['per_clip'])} clips; scores in percent. Tokenizer: {record['tokenizer']}."]
    notes += [f"Not computed: {names}: {reason}." for reason, names in by_reason(record["not_computed"]).items()]
    return markdown_table(rows) + "\n\n" + "\n".join(f"- {note}" for note in notes)


def _p_value(value: float) -> str:
    return f"{value:.3f}" if value >= 0.001 else "< 0.001"
