"""Stages 3, 4, 5 and 7: audio, features and embeddings, for the recorded sets or for the mix-ups."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.features.workspace import Workspace
from espnet2_aac.fileio.datadir import read_captions, read_data_dir
from espnet2_aac.mixup.mixups import is_mixup_dir
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.mixups import Mixups
from espnet2_aac.recipe.step import Sharded, Step


def format_audio(experiment: Experiment) -> Step:
    """A model from elsewhere has its own rate, so stage 10 formats for it."""
    return Sharded([experiment.workspace.audio(name) for name in experiment.recorded_sets if experiment.trains])


def dump_features(experiment: Experiment, device: str) -> Step:
    return _features(experiment, experiment.recorded_sets if experiment.trains else [], device)


def embed_captions(experiment: Experiment, device: str) -> Step:
    sets = [*experiment.training_sets, experiment.valid_set] if experiment.trains else []
    return _Embed(experiment.workspace, sets, device)


def mix_audio(experiment: Experiment) -> Step:
    """With raw features the loader mixes instead."""
    Mixups(experiment).require()
    sets = experiment.mixup_sets if experiment.pretrain.feats_type == "dumped" else []
    return Sharded([experiment.workspace.audio(name) for name in sets])


def dump_mixup_features(experiment: Experiment, device: str) -> Step:
    return _features(experiment, experiment.mixup_sets, device)


def embed_mixup_captions(experiment: Experiment, device: str) -> Step:
    return _Embed(experiment.workspace, experiment.mixup_sets, device)


def _features(experiment: Experiment, sets: Sequence[str], device: str) -> Step:
    workspace = Workspace(Path(experiment.workdir), experiment.pretrain, device)
    lossless = {experiment.valid_set, *experiment.test_sets}
    dumped = sets if experiment.pretrain.feats_type == "dumped" else []
    # A lossless dump serves training too, and another experiment may decode from it.
    return Sharded(
        [workspace.features(n, lossless=True) if n in lossless else workspace.existing_features(n) for n in dumped]
    )


@dataclass(frozen=True)
class _Embed(Step):
    workspace: Workspace
    sets: Sequence[str]
    device: str

    def pending(self) -> int:
        return int(
            self.workspace.config.embedder is not None and bool(self.workspace.embeddings.missing(self._captions()))
        )

    def run(self, job: int = 1, jobs: int = 1) -> None:
        if self.pending():
            self.workspace.embeddings.add(self._captions(), self.workspace.pretrained.load_embedder(self.device))

    def _captions(self) -> list[str]:
        captions = []
        for folder in map(self.workspace.data, self.sets):
            if not is_mixup_dir(folder):
                read_data_dir(folder)  # refuses a directory that is missing or inconsistent
            captions += [caption for texts in read_captions(folder).values() for caption in texts]
        return captions
