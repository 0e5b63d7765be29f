"""The two pictures that we draw: training curves and the ablation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from espnet2_aac.fileio.atomic import atomic_open

_CURVES = {"loss_ce": "Cross-entropy", "loss_infonce": "InfoNCE", "acc": "Next-token accuracy"}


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


def plot_differences(rows: Mapping[str, tuple[float, float, float]], title: str, path: Path) -> None:
    """For each row, its difference from the full model and that difference's interval, in points."""
    figure = Figure(figsize=(8, 1.2 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for position, (value, low, high) in enumerate(rows.values()):
        axes.plot([100 * low, 100 * high], [position, position], color="tab:blue")
        axes.plot(100 * value, position, "o", color="tab:blue")
    axes.axvline(0, color="grey", linewidth=1)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.set_xlabel(f"{title}: difference from the full model, with its 95 % interval")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic_open(path) as stream:
        figure.savefig(stream, format="png", dpi=100)
