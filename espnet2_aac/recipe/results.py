"""`RESULTS.md`: an experiment's scores, with all that is needed to judge them."""

import logging
import platform
import shutil
import subprocess
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from urllib.parse import quote

from espnet2_aac.cache.stamps import Stamp, read_unchanged
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import locked, write_text
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError
from espnet2_aac.metrics.catalog import shown
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.reranking import Reranker
from espnet2_aac.recipe.scoring import REPORT_FILE, SCORES_FILE, Retrieval, Scoring
from espnet2_aac.recipe.statement import heading
from espnet2_aac.reports import paper
from espnet2_aac.reports.tables import escaped, score_table

logger = logging.getLogger(__name__)

_PACKAGES = ("espnet2_aac", "espnet", "torch", "transformers", "sentence-transformers", "aac-metrics")


def write_results(experiment: Experiment) -> str:
    """Write the file, with every decoding that has been scored, and return this run's scores as text."""
    reranker, path = Reranker(experiment), experiment.folder / "RESULTS.md"
    current = {}
    for scoring in (Scoring(reranker, name) for name in experiment.scored_sets):
        current[scoring.folder] = record = scoring.read()
        record["system"]["departures"] = scoring.statement
        if experiment.retrieval:
            record["retrieval"] = Retrieval(reranker, scoring.set_name).summary()
    with locked([experiment.folder / ".results.lock"], quiet=True):
        records = current | {folder: record for folder, record in _stored(experiment) if folder not in current}
        sections = [_section(experiment, folder, record, reranker.source.digest) for folder, record in records.items()]
        with Stamp(experiment.folder, "results", "", (path.name,)).rewriting():
            write_text(path, "\n\n".join([f"# Results of {escaped(experiment.tag)}", *sections, _environment()]) + "\n")
    tables = [
        f"{folder.name}\n\n{_table(experiment, folder, record)}\n- Listen: {folder / REPORT_FILE}"
        for folder, record in current.items()
    ]
    return "\n\n".join([*tables, f"{path} has these scores, with the run's {heading(experiment).lower()}."])


def _stored(experiment: Experiment) -> Iterator[tuple[Path, Record]]:
    for path in sorted(experiment.folder.glob(f"decode/*/*/{SCORES_FILE}")):
        try:
            data = read_unchanged(path, "Run its stage 12 again")
            yield path.parent, formats.check_version("scores", formats.parse_json(data, path), path)
        except AacError as error:
            logger.warning("RESULTS.md leaves out %s", error)


def _table(experiment: Experiment, folder: Path, record: Record) -> str:
    system = record["system"]
    figures = paper.figures(folder.name, len(record["per_clip"]), system["method"])
    lines = [score_table(record, figures if experiment.compare_with_paper else None)]
    lines += [f"**Caution:** {escaped(caution)}" for caution in system.get("cautions", ())]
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


def _section(experiment: Experiment, folder: Path, record: Record, own_model: str) -> str:
    system, report = record["system"], quote((folder / REPORT_FILE).relative_to(experiment.folder).as_posix())
    named = system.get("settings", {}).get("inference_aac_model")
    weights = f"Weights: {escaped(named) + ', ' if named else ''}{system['model'][:8]}"
    weights += "." if system["model"] == own_model else ", which are not those of the last run."
    notes = "\n".join(
        f"- {escaped(text)}" for text in system["departures"] + [paper.STANDING] * experiment.compare_with_paper
    )
    return (
        f"## {escaped(folder.name)}, {escaped(folder.parent.name)}\n\n{_table(experiment, folder, record)}\n"
        f"- {weights}\n- [Listen to the clips]({report})\n\n### {heading(experiment)}\n\n{notes}"
    )


def _environment() -> str:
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
