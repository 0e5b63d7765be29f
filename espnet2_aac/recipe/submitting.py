"""Stage 14: the DCASE package of up to four experiments."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.config import read_yaml
from espnet2_aac.data.datadir import read_data_dir
from espnet2_aac.errors import AacError
from espnet2_aac.recipe.experiment import PLAN_FILE, Experiment
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.recipe.reranking import CAPTIONS_FILE, Reranker, Reranking
from espnet2_aac.recipe.scoring import Scoring
from espnet2_aac.recipe.training import as_trained
from espnet2_aac.reports.submission import MAX_SYSTEMS, System, write_submission

logger = logging.getLogger(__name__)


def check_submission(experiment: Experiment, names: Sequence[str]) -> list[Experiment]:
    """The systems, from `TAG` or `TAG/INFERENCE_TAG`. By default it is this run. Raises before anything is decoded."""
    if not experiment.submission_set or not (experiment.workspace.data(experiment.submission_set) / "wav.scp").exists():
        raise AacError(
            f"there is no set to submit: data/{experiment.submission_set or '<--submission_set>'} is missing. "
            "For Clotho, add the test split to the corpus and run stage 2 again"
        )
    if len(names) > MAX_SYSTEMS:
        raise AacError(f"--submission_tags takes up to {MAX_SYSTEMS} systems, not {' '.join(names)}")
    if not re.fullmatch(r"[\w-]+", experiment.submission_label):
        raise AacError("--submission_label must be like Lastname_Institute_task6")
    for path in filter(None, (experiment.submission_template, experiment.submission_report)):
        if not Path(path).is_file():
            raise AacError(f"{path}: no such file")
    systems = [_find_system(experiment, name) for name in names] or [experiment]
    if len(set(map(system_name, systems))) < len(systems):
        raise AacError(f"--submission_tags names a system twice: {', '.join(map(system_name, systems))}")
    for system in systems:
        Scoring(Reranker(system), system.test_sets[0]).read()
    return systems


def system_name(system: Experiment) -> str:
    return f"{system.tag}/{system.inference_tag}"


def describe_systems(systems: Sequence[Experiment]) -> Iterator[str]:
    """What goes in, and what else could."""
    for number, system in enumerate(systems, 1):
        others = [f"{system.tag}/{name}" for name in _scored_decodings(system.folder) if name != system.inference_tag]
        also = f". Also scored: {', '.join(others)}; --submission_tags can name those" if others else ""
        yield f"System {number}: {system_name(system)} (method {system.inference.method}){also}"


def _find_system(experiment: Experiment, name: str) -> Experiment:
    """A tag alone has the decoding of its last run, which for this run's tag is this one."""
    tag, _, decoding = name.partition("/")
    folder = experiment.folder.parent / tag
    if not (folder / PLAN_FILE).exists():
        raise AacError(f"{folder}: no such experiment")
    system = experiment if tag == experiment.tag else Experiment.load(folder / PLAN_FILE)
    if decoding not in ("", system.inference_tag):
        if not (plan := folder / "decode" / decoding / PLAN_FILE).exists():
            known = ", ".join(_scored_decodings(folder)) or "none"
            raise AacError(f"{plan.parent}: no such scored decoding; run its stage 12 first. There are: {known}")
        system = Experiment.load(plan)
    return replace(system, workdir=experiment.workdir)  # the folder may have been moved since


def _scored_decodings(folder: Path) -> list[str]:
    return sorted(plan.parent.name for plan in folder.glob(f"decode/*/{PLAN_FILE}"))


def submit(experiment: Experiment, tags: Sequence[str]) -> Path:
    name, template, report = experiment.submission_set, experiment.submission_template, experiment.submission_report
    systems = [_submitted_system(system, name) for system in check_submission(experiment, tags)]
    names = [clip.name for clip in read_data_dir(experiment.workspace.data(name))]
    path = experiment.folder / "submission.zip"
    meta = read_yaml(Path(template)) if template else None
    with Stamp(experiment.folder, "submission", "", (path.name,)).rewriting():
        write_submission(path, experiment.submission_label, systems, names, meta, Path(report) if report else None)
    if not template:
        logger.warning("The meta files hold only what we know. Give this year's template as --submission_template")
    if not report:
        logger.warning("The package has no technical report. Give the PDF as --submission_report")
    return path


def _submitted_system(experiment: Experiment, name: str) -> System:
    reranker = Reranker(experiment)
    Reranking(reranker, name).require(editable=[CAPTIONS_FILE])
    learnable, frozen = _count_parameters(reranker.source)
    scores = Scoring(reranker, experiment.test_sets[0]).read()
    return System(system_name(experiment), experiment.decode_dir(name) / CAPTIONS_FILE, scores, learnable, frozen)


def _count_parameters(source: ModelSource) -> tuple[int, int]:
    """The learnable and the frozen. A frozen encoder or language model that members share counts once."""
    experiments = [as_trained(model.experiment) for model in source.models for _ in model.members]
    learnable, frozen = 0, dict[str, int]()
    for member, experiment in zip(source.load(), experiments, strict=True):
        learnable += sum(parameter.numel() for parameter in member.model.parameters() if parameter.requires_grad)
        base = sum(parameter.numel() for parameter in member.model.parameters() if not parameter.requires_grad)
        frozen[str(member.card.architecture.decoder_conf.get("pretrained"))] = base
        if all(phase.config.freeze_encoder for phase in experiment.phases):
            frozen[member.card.encoder.digest] = member.card.encoder.parameters
        else:
            learnable += member.card.encoder.parameters
    return learnable, sum(frozen.values())
