"""The two pictures that we draw: training curves and differences between systems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from espnet2_aac.data.atomic import atomic_open
from espnet2_aac.metrics.catalog import label, scale
from espnet2_aac.metrics.statistics import Difference

_CURVES = {"loss_ce": "Cross-entropy", "loss_infonce": "InfoNCE", "acc": "Next-token accuracy"}


@dataclass(frozen=True)
class Point:
    difference: Difference | None  # None for the baseline
    seeds: Sequence[float] = ()  # each one's distance from the baseline's mean


@dataclass(frozen=True)
class Panel:
    subject: str  # such as the set
    metric: str
    points: Mapping[str, Point]  # by system


def plot_curves(histories: Mapping[str, Sequence[Mapping[str, float]]], path: Path) -> None:
    """A row for each training stage, from its statistics by epoch."""
    figure = Figure(figsize=(11, 3 * len(histories)), layout="constrained")
    grid = figure.subplots(len(histories), len(_CURVES), squeeze=False)
    for row, (stage, history) in zip(grid, histories.items(), strict=True):
        for axes, (name, title) in zip(row, _CURVES.items(), strict=True):
            if f"train.{name}" not in history[0]:
                axes.set_visible(False)
                continue
            for phase in "train", "valid":
                axes.plot(
                    range(1, len(history) + 1), [epoch[f"{phase}.{name}"] for epoch in history], ".-", label=phase
                )
            axes.set(title=f"{stage}: {title}", xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()
    _save(figure, path)


def plot_differences(grid: Sequence[Sequence[Panel]], baseline: str, path: Path) -> None:
    """The panels of a line have the same systems."""
    heights = [1.3 + 0.35 * len(line[0].points) for line in grid]
    names = max(len(name) for line in grid for name in line[0].points)
    size = 1 + 0.08 * min(names, 100) + 4.5 * max(map(len, grid)), sum(heights)
    figure = Figure(figsize=size, layout="constrained")
    for part, line in zip(figure.subfigures(len(grid), squeeze=False, height_ratios=heights).flat, grid, strict=True):
        for axes, panel in zip(part.subplots(1, len(line), squeeze=False, sharey=True).flat, line, strict=True):
            unit = scale(panel.metric)
            for position, point in enumerate(panel.points.values()):
                change = point.difference or Difference(0, 0, 0, 1)
                axes.plot([unit * change.low, unit * change.high], [position, position], color="tab:blue")
                axes.plot(unit * change.value, position, "o", color="tab:blue")
                axes.plot([unit * seed for seed in point.seeds], [position + 0.25] * len(point.seeds), "|", color="0.3")
            axes.axvline(0, color="grey", linewidth=1, zorder=0)
            axes.set_yticks(range(len(panel.points)), list(panel.points), parse_math=False)
            axes.set_ylim(len(panel.points) - 0.5, -0.5)
            axes.set_title(f"{label(panel.metric)}, {panel.subject}", parse_math=False)
            ticks = "\nTicks are single seeds" if any(point.seeds for point in panel.points.values()) else ""
            axes.set_xlabel(f"Difference from {baseline}, with its 95 % interval{ticks}")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic_open(path) as stream:
        figure.savefig(stream, format=path.suffix[1:], dpi=100)
