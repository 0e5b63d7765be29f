"""Stages 3, 4, 5 and 7: which audio, features and embeddings an experiment needs."""

from collections.abc import Sequence

from espnet2_aac.fileio.output import Output
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.mixups import mixup_sets
from espnet2_aac.recipe.model_check import require_current_left_out


def formatted_audio(experiment: Experiment) -> Sequence[Output]:
    """A model from elsewhere has its own rate, so stage 10 formats for it."""
    return [experiment.workspace.recorded(name) for name in experiment.recorded_sets if experiment.trains]


def features(experiment: Experiment) -> Sequence[Output]:
    if not _dumps_features(experiment):
        return []
    require_current_left_out(experiment)
    decoded = {experiment.valid_set, *experiment.test_sets}
    return [experiment.workspace.features(name, lossless=name in decoded) for name in experiment.recorded_sets]


def embeddings(experiment: Experiment) -> Sequence[Output]:
    return _embeddings(experiment, [*experiment.training_sets, experiment.valid_set] if experiment.trains else [])


def mixed_audio(experiment: Experiment) -> Sequence[Output]:
    """With raw features the loader mixes instead."""
    return [experiment.workspace.mixed(name) for name in mixup_sets(experiment) if _dumps_features(experiment)]


def mixup_features(experiment: Experiment) -> Sequence[Output]:
    return [experiment.workspace.features(name) for name in mixup_sets(experiment) if _dumps_features(experiment)]


def mixup_embeddings(experiment: Experiment) -> Sequence[Output]:
    return _embeddings(experiment, mixup_sets(experiment))


def _dumps_features(experiment: Experiment) -> bool:
    return experiment.trains and experiment.pretrain.feats_type == "dumped"


def _embeddings(experiment: Experiment, sets: Sequence[str]) -> Sequence[Output]:
    wanted = experiment.workspace.embeddings(sets) if sets else None
    return [wanted] if wanted else []
