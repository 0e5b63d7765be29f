"""Stage 14: the DCASE package of up to four experiments."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.config import read_yaml
from espnet2_aac.errors import AacError
from espnet2_aac.fileio.datadir import read_data_dir
from espnet2_aac.recipe.experiment import PLAN_FILE, Experiment
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.recipe.reranking import CAPTIONS_FILE, Reranking
from espnet2_aac.recipe.scoring import Scoring
from espnet2_aac.scoring.submission import MAX_SYSTEMS, System, write_submission

logger = logging.getLogger(__name__)


def check_submission(experiment: Experiment, tags: Sequence[str]) -> list[Experiment]:
    """The experiments of `tags`, each with the settings of its last run. Raises before anything is decoded."""
    if not experiment.submission_set or not (experiment.workspace.data(experiment.submission_set) / "wav.scp").exists():
        raise AacError(
            f"there is no set to submit: data/{experiment.submission_set or '<--submission_set>'} is missing. "
            "For Clotho, add the test split to the corpus and run stage 2 again"
        )
    if len(set(tags)) < len(tags) or len(tags) > MAX_SYSTEMS:
        raise AacError(f"--submission_tags takes up to {MAX_SYSTEMS} different tags, not {' '.join(tags)}")
    if not re.fullmatch(r"[\w-]+", experiment.submission_label):
        raise AacError("--submission_label must be like Lastname_Institute_task6")
    for path in filter(None, (experiment.submission_template, experiment.submission_report)):
        if not Path(path).is_file():
            raise AacError(f"{path}: no such file")
    systems = []
    for plan in (experiment.folder.parent / tag / PLAN_FILE for tag in tags):
        if not plan.exists():
            raise AacError(f"{plan.parent}: no such experiment")
        systems.append(system := Experiment.load(plan))
        Scoring(system).read(system.test_sets[0])
    return systems


def submit(experiment: Experiment, tags: Sequence[str]) -> Path:
    name, template, report = experiment.submission_set, experiment.submission_template, experiment.submission_report
    systems = [_describe(system, name) for system in check_submission(experiment, tags)]
    names = [clip.name for clip in read_data_dir(experiment.workspace.data(name))]
    path = experiment.folder / "submission.zip"
    meta = read_yaml(Path(template)) if template else None
    write_submission(path, experiment.submission_label, systems, names, meta, Path(report) if report else None)
    if not template:
        logger.warning("The meta files hold only what we know. Give this year's template as --submission_template")
    if not report:
        logger.warning("The package has no technical report. Give the PDF as --submission_report")
    return path


def _describe(experiment: Experiment, name: str) -> System:
    Reranking(experiment, [name]).require()
    trained = ModelSource(experiment).load()
    learnable, frozen = sum(p.numel() for p in trained.model.parameters()), trained.card.encoder.parameters
    if experiment.trains and not (experiment.pretrain.freeze_encoder and experiment.finetune.freeze_encoder):
        learnable, frozen = learnable + frozen, 0
    scores = Scoring(experiment).read(experiment.test_sets[0])
    return System(experiment.decode_dir(name) / CAPTIONS_FILE, scores, learnable, frozen)
