"""Writes `RESULTS.md`, which holds an experiment's scores and all that is needed to judge them."""

import logging
import platform
import shutil
import subprocess
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from urllib.parse import quote

from espnet2_aac.cache.stamps import Stamp, read_unchanged
from espnet2_aac.data.atomic import locked, write_text
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError
from espnet2_aac.metrics.catalog import shown
from espnet2_aac.migrations.scores import read_scores
from espnet2_aac.reports.statement import STANDING, heading, paper_figures
from espnet2_aac.reports.tables import escaped, score_table

logger = logging.getLogger(__name__)

_PACKAGES = ("espnet2_aac", "espnet", "torch", "transformers", "sentence-transformers", "aac-metrics")


def write_results_file(experiment: Path, current: Mapping[Path, Record], model: str, compare_with_paper: bool) -> Path:
    """Write an experiment's `RESULTS.md`, with every decoding that has been scored, and return its path.

    Args:
        experiment: the experiment's folder.
        current: the scores of this run, which come first, by their folder.
        model: the digest of this run's weights.
        compare_with_paper: whether to show the paper's figures.
    """
    path, records = experiment / "RESULTS.md", dict(current)
    with locked([experiment / ".results.lock"], quiet=True):
        for scores in sorted(experiment.glob("decode/*/*/scores.json")):
            try:
                read_unchanged(scores, "Run its stage 12 again")
                records.setdefault(scores.parent, read_scores(scores.parent.absolute()))
            except AacError as error:
                logger.warning("RESULTS.md leaves out %s", error)
        sections = [_section(folder, record, model, compare_with_paper) for folder, record in records.items()]
        with Stamp(experiment, "results", "", (path.name,)).rewriting():
            write_text(
                path, "\n\n".join([f"# Results of {escaped(experiment.name)}", *sections, _environment()]) + "\n"
            )
    return path


def score_summary(folder: Path, record: Record, compare_with_paper: bool) -> str:
    """Return one decoding's table of scores, with its cautions, its oracle and its tuning, as Markdown."""
    system = record["system"]
    figures = paper_figures(folder.name, len(record["per_clip"]), system["method"])
    lines = [score_table(record, figures if compare_with_paper else None)]
    lines += [f"**Caution:** {escaped(caution)}" for caution in system["cautions"]]
    if system["oracle_cider_d"] is not None:
        lines.append(f"Oracle CIDEr-D, with each clip's best candidate: {shown('cider_d', system['oracle_cider_d'])}.")
    if tuning := system["tuning"]:
        weights = ", ".join(f"{name} {weight:g}" for name, weight in tuning["weights"].items())
        tuned, untuned, oracle = (shown("cider_d", tuning[key]) for key in ("score", "untuned_score", "oracle_score"))
        lines.append(f"Tuned weights: {weights}. Validation CIDEr-D: {tuned}; untuned {untuned}; oracle {oracle}.")
    if "retrieval" in record:
        lines.append(record["retrieval"])
    if system["without_fluent_candidate"]:
        lines.append(f"{system['without_fluent_candidate']} clips had no fluent candidate.")
    return "\n- ".join(lines)


def _section(folder: Path, record: Record, model: str, compare_with_paper: bool) -> str:
    """Return the section of `RESULTS.md` for one decoding."""
    system, report = record["system"], quote("/".join([*folder.parts[-3:], "report.html"]))
    summary = score_summary(folder, record, compare_with_paper)
    checkpoint = system["settings"].get("inference_aac_model")
    weights = f"Weights: {escaped(checkpoint) + ', ' if checkpoint else ''}{system['model'][:8]}"
    weights += "." if system["model"] == model else ", which are not those of the last run."
    notes = "\n".join(
        f"- {escaped(text)}" for text in system["departures"] + ([STANDING] if compare_with_paper else [])
    )
    return (
        f"## {escaped(folder.name)}, {escaped(folder.parent.name)}\n\n{summary}\n"
        f"- {weights}\n- [Listen to the clips]({report})\n\n### {heading(compare_with_paper)}\n\n{notes}"
    )


def _environment() -> str:
    """Return the section with the commit and the versions of the main packages."""
    versions = [f"Python {platform.python_version()}", *(f"{name} {_version(name)}" for name in _PACKAGES)]
    return f"## Environment\n\n- Commit: {_commit()}\n- Versions: {', '.join(versions)}"


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "(not installed)"


def _commit() -> str:
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return "unknown, since this is not a git checkout"
    command = ["git", "-C", str(root), "describe", "--always", "--abbrev=40", "--dirty= with uncommitted changes"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or "unknown"
