"""A comparison as Markdown, LaTeX, CSV and a plot. Names and settings are the user's, and stay text in each."""

import re
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from espnet2_aac.data.tables import format_csv
from espnet2_aac.metrics.catalog import label, shown
from espnet2_aac.reports.compare import Row, Score, Table
from espnet2_aac.reports.settings import worded
from espnet2_aac.reports.tables import markdown_table, span

_MOST_IN_A_CELL = 70  # characters of settings; more go under the table
_LATEX = {
    **{character: f"\\{character}" for character in "{}$&#%_"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they would be its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}


def as_markdown(tables: Sequence[Table]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*<>\[\]|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))

    parts = []
    for table in tables:
        parts.append(f"{escaped(table.set)}, {table.clips:,} clips")
        parts.append(markdown_table([list(map(escaped, cells)) for cells in _cells(table)]))
        parts.append("\n".join(f"- {escaped(note)}" for note in _notes(table)))
    return "\n\n".join(parts)


def as_latex(tables: Sequence[Table]) -> str:
    """A `tabular` for each set, which needs no package, after its notes as comments."""

    def escaped(text: str) -> str:
        return re.sub(r"-(?=-)", "-{}", _one_line(text).translate(str.maketrans(_LATEX)))

    def typeset(cell: str, alignment: str) -> str:
        return escaped(cell).replace("-", "$-$") if alignment == "r" else escaped(cell)

    lines = []
    for table in tables:
        cells = _cells(table)
        columns = "".join("l" if title in ("System", "Settings") else "r" for title in cells[0])
        first = " & ".join(map(escaped, cells[0])) + r" \\"
        rest = [" & ".join(map(typeset, row, columns)) + r" \\" for row in cells[1:]]
        lines += [f"% {_one_line(note)}" for note in (f"{table.set}, {table.clips:,} clips", *_notes(table))]
        lines += [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\hline",
            first,
            r"\hline",
            *rest,
            r"\hline",
            r"\end{tabular}",
            "",
        ]
    return "\n".join(lines)


def as_csv(tables: Sequence[Table]) -> str:
    """A line for each system and metric, in fractions."""

    def text(value: str) -> str:
        return re.sub(r"^(?=[=+\-@])", "'", _one_line(value))  # a spreadsheet would read a formula

    header = "set system settings seeds metric mean spread difference low high p_value"
    lines = [
        [text(table.set), text(row.name), text(worded(row.settings)), row.seeds, name, score.mean, score.spread]
        + (list(astuple(score.difference)) if score.difference else [None] * 4)
        for table in tables
        for row in table.rows
        for name, score in row.scores.items()
    ]
    return format_csv([header.split(), *lines])


def write_plot(tables: Sequence[Table], path: Path) -> None:
    from espnet2_aac.reports.plots import Panel, Point, plot_differences

    def panel(table: Table, name: str) -> Panel:
        baseline = next(row for row in table.rows if row.is_baseline)
        points = {}
        for row in table.rows:
            score = row.scores[name]
            seeds = [value - baseline.scores[name].mean for value in score.by_seed] if row.seeds > 1 else []
            points[_one_line(row.name)] = Point(score.difference, seeds)
        return Panel(table.set, name, points)

    plot_differences([[panel(table, name) for name in table.metrics] for table in tables], "the baseline", path)


def _cells(table: Table) -> list[list[str]]:
    def settings(row: Row) -> str:
        return worded(row.settings) if _fits(row) else f"{len(row.settings)} below"

    def mean(name: str, score: Score) -> str:
        return shown(name, score.mean) + ("" if score.spread is None else f" ± {shown(name, score.spread)}")

    def change(name: str, score: Score) -> str:
        found = score.difference
        return f"{shown(name, found.value, '+')} ({span(name, found.low, found.high, '+')})" if found else "baseline"

    columns = [["System", *(row.name for row in table.rows)]]
    if table.usual_settings:
        columns.append(["Settings", *map(settings, table.rows)])
    if any(row.seeds > 1 for row in table.rows):
        columns.append(["Seeds", *(str(row.seeds) for row in table.rows)])
    for name in table.metrics:
        columns.append([label(name), *(mean(name, row.scores[name]) for row in table.rows)])
        if len(table.rows) > 1:
            columns.append(["Difference", *(change(name, row.scores[name]) for row in table.rows)])
    return [list(cells) for cells in zip(*columns, strict=True)]


def _notes(table: Table) -> list[str]:
    baseline = next(row for row in table.rows if row.is_baseline)
    others = [row for row in table.rows if row is not baseline]
    has_seeds = any(row.seeds > 1 for row in table.rows)
    notes = ["Scores are in percent" + (": the mean ± the standard deviation over seeds." if has_seeds else ".")]
    if others:
        covered = "both clips and seeds" if has_seeds else "the choice of clips, but not the luck of a seed"
        notes.append(f"Differences are paired by clip. Their 95 % intervals cover {covered}.")
    lone = [row for row in others if has_seeds and row.seeds == baseline.seeds == 1]
    borrowing = [row for row in others if (row.seeds == 1) != (baseline.seeds == 1)]
    remarks = {
        "Paired by seed too, as decoded from the baseline's training runs": [r for r in others if r.paired_by_seed],
        "One run against several, taken to vary between seeds as those do": borrowing,
        "One run against one, so the interval covers only clips": lone,
        "Scored before all settings were recorded, so more may differ": [
            row for row in table.rows if not row.settings_complete
        ],
    }
    notes += [f"{remark}: {'; '.join(row.name for row in rows)}." for remark, rows in remarks.items() if rows]
    if table.usual_settings:
        notes.append(f"Settings, where they apply and a row gives no other: {worded(table.usual_settings)}.")
    notes += [f"Settings of {row.name}: {worded(row.settings)}." for row in table.rows if not _fits(row)]
    return notes + table.notes


def _fits(row: Row) -> bool:
    return len(worded(row.settings)) <= _MOST_IN_A_CELL


def _one_line(text: str) -> str:
    return " ".join(text.split())
