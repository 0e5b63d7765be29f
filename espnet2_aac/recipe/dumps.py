"""Stages 3, 4, 5 and 7: which audio, features and embeddings an experiment needs."""

from collections.abc import Callable, Iterable, Sequence

from espnet2_aac.features.workspace import Workspace
from espnet2_aac.fileio.output import Output
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.mixups import mixup_sets
from espnet2_aac.recipe.model_check import require_current_left_out


def formatted_audio(experiment: Experiment) -> Sequence[Output]:
    """A model from elsewhere has its own rate, so stage 10 formats for it."""
    streams = experiment.workspace.streams if experiment.trains else []
    return _distinct(stream.recorded(name) for stream in streams for name in experiment.recorded_sets)


def features(experiment: Experiment) -> Sequence[Output]:
    if not _dumps_features(experiment):
        return []
    require_current_left_out(experiment)
    decoded = {experiment.valid_set, *experiment.test_sets}
    streams, sets = experiment.workspace.streams, experiment.recorded_sets
    return _distinct(stream.dump(name, lossless=name in decoded) for stream in streams for name in sets)


def embeddings(experiment: Experiment) -> Sequence[Output]:
    return _embeddings(experiment, [*experiment.training_sets, experiment.valid_set] if experiment.trains else [])


def mixed_audio(experiment: Experiment) -> Sequence[Output]:
    """With raw features the loader mixes instead."""
    return _of_mixups(experiment, Workspace.mixed)


def mixup_features(experiment: Experiment) -> Sequence[Output]:
    return _of_mixups(experiment, Workspace.dump)


def mixup_embeddings(experiment: Experiment) -> Sequence[Output]:
    return _embeddings(experiment, mixup_sets(experiment))


def _of_mixups(experiment: Experiment, output: Callable[[Workspace, str], Output]) -> Sequence[Output]:
    sets = [name for name in mixup_sets(experiment) if _dumps_features(experiment)]
    return _distinct(output(stream, name) for name in sets for stream in experiment.workspace.streams)


def _distinct(outputs: Iterable[Output]) -> Sequence[Output]:
    """Streams of one sample rate share their audio."""
    return list({output.folder: output for output in outputs}.values())


def _dumps_features(experiment: Experiment) -> bool:
    return experiment.trains and experiment.pretrain.feats_type == "dumped"


def _embeddings(experiment: Experiment, sets: Sequence[str]) -> Sequence[Output]:
    wanted = experiment.workspace.embeddings(sets) if sets else None
    return [wanted] if wanted else []
