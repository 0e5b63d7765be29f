"""`RESULTS.md`: an experiment's scores, with all that is needed to judge them."""

import platform
import re
import shutil
import subprocess
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from urllib.parse import quote

from espnet2_aac.fileio import formats
from espnet2_aac.fileio.atomic import write_text
from espnet2_aac.fileio.formats import Record
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.scoring import REPORT_FILE, SCORES_FILE, Scoring
from espnet2_aac.scoring.catalog import shown
from espnet2_aac.scoring.tables import score_table

# The paper's Table 2, on the 1,045 clips of Clotho's evaluation split.
_PAPER = {
    "sample": {"meteor": 0.193, "cider_d": 0.506, "spice": 0.146, "spider": 0.326, "spider_fl": 0.326},
    "beam": {"meteor": 0.187, "cider_d": 0.474, "spice": 0.134, "spider": 0.304, "spider_fl": 0.303},
}
_PACKAGES = ("espnet2_aac", "espnet", "torch", "transformers", "sentence-transformers", "aac-metrics")
_STANDING = (
    "In every run, and on purpose: padding never changes a clip's result, a mix-up's ratio always holds, a frozen "
    "encoder is in evaluation mode, validation uses all captions, and decoder scores are kept from decoding "
    "(see docs/paper.md)."
)


def write_results(experiment: Experiment) -> str:
    """Write the file, with every decoding of the current model, and return this run's scores as text."""
    scoring = Scoring(experiment)
    current = {experiment.decode_dir(name): scoring.read(name) for name in experiment.test_sets}
    stored = {p.parent: formats.load("scores", p) for p in sorted(experiment.folder.glob(f"decode/*/*/{SCORES_FILE}"))}
    model = scoring.reranking.source.digest
    records = current | {folder: record for folder, record in stored.items() if record["system"]["model"] == model}
    path = experiment.folder / "RESULTS.md"
    sections = [_section(folder, record, experiment.folder) for folder, record in records.items()]
    write_text(path, "\n\n".join([f"# Results of {_escaped(experiment.tag)}", *sections, _environment()]) + "\n")
    tables = [
        f"{folder.name}\n\n{_table(folder, record)}\n- Listen: {folder / REPORT_FILE}"
        for folder, record in current.items()
    ]
    departures = {departure for record in current.values() for departure in record["system"]["departures"]}
    return "\n\n".join([*tables, f"{path} has these scores and the run's {len(departures)} departures from the paper."])


def _table(folder: Path, record: Record) -> str:
    whole_clotho = folder.name == "clotho_evaluation" and len(record["per_clip"]) == 1045
    system = record["system"]
    lines = [score_table(record, _PAPER[system["method"]] if whole_clotho else None)]
    if system["oracle_cider_d"] is not None:
        lines.append(f"Oracle CIDEr-D, with each clip's best candidate: {shown('cider_d', system['oracle_cider_d'])}.")
    if tuning := system["tuning"]:
        weights = ", ".join(f"{name} {weight:g}" for name, weight in tuning["weights"].items())
        tuned, untuned, oracle = (shown("cider_d", tuning[key]) for key in ("score", "untuned_score", "oracle_score"))
        lines.append(f"Tuned weights: {weights}. Validation CIDEr-D: {tuned}; untuned {untuned}; oracle {oracle}.")
    if system["without_fluent_candidate"]:
        lines.append(f"{system['without_fluent_candidate']} clips had no fluent candidate.")
    return "\n- ".join(lines)


def _section(folder: Path, record: Record, root: Path) -> str:
    report = quote((folder / REPORT_FILE).relative_to(root).as_posix())
    departures = "\n".join(f"- {_escaped(text)}" for text in [*record["system"]["departures"], _STANDING])
    return (
        f"## {_escaped(folder.name)}, {_escaped(folder.parent.name)}\n\n{_table(folder, record)}\n"
        f"- [Listen to the clips]({report})\n\n### Departures from the paper\n\n{departures}"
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


def _escaped(text: str) -> str:
    """Names from the user stay text in Markdown."""
    return re.sub(r"([\\`*<>\[\]])", r"\\\1", text)
