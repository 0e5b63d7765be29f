"""The steps of `aac.sh`, in its order. A step is a list of outputs that the same jobs make."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.output import Output
from espnet2_aac.recipe import dumps
from espnet2_aac.recipe.ablation import Ablation
from espnet2_aac.recipe.data_review import DataReview
from espnet2_aac.recipe.decoding import decodings, formatted_for_decoding
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.mixups import Mixups
from espnet2_aac.recipe.model_check import ModelCheck
from espnet2_aac.recipe.model_source import Import
from espnet2_aac.recipe.packing import Packing
from espnet2_aac.recipe.reranking import Reranker, Reranking
from espnet2_aac.recipe.retrieval import Retrieval
from espnet2_aac.recipe.scoring import Scoring
from espnet2_aac.recipe.sharing import Sharing
from espnet2_aac.recipe.training import Training


@dataclass(frozen=True)
class Step:
    stage: int | None  # None: only when it is asked for by name
    outputs: Callable[..., Sequence[Output]]  # of an experiment. Stages 10 and 11 take other sets too


def _phase(name: str, experiment: Experiment) -> list[Output]:
    return [Training(experiment, phase) for phase in experiment.phases if phase.name == name]


def _rerankings(experiment: Experiment, *sets: str) -> list[Output]:
    reranker = Reranker(experiment)
    return [Reranking(reranker, name) for name in sets or experiment.scored_sets]


def _scorings(experiment: Experiment) -> list[Output]:
    kinds: list[Callable[[Reranker, str], Output]] = [Scoring, Retrieval] if experiment.retrieval else [Scoring]
    return [kind(Reranker(experiment), name) for kind in kinds for name in experiment.scored_sets]


STEPS = {
    "load_parts": Step(3, lambda e: e.workspace.parts if e.trains else []),
    "format_audio": Step(3, dumps.formatted_audio),
    "review_data": Step(3, lambda e: [DataReview(e)] if e.trains else []),
    "check_model": Step(4, lambda e: [ModelCheck(e)] if e.trains else []),
    "dump_features": Step(4, dumps.features),
    "embed_captions": Step(5, dumps.embeddings),
    "mixups": Step(6, lambda e: [Mixups(e)] if e.has_mixups else []),
    "mix_audio": Step(7, dumps.mixed_audio),
    "dump_mixup_features": Step(7, dumps.mixup_features),
    "embed_mixup_captions": Step(7, dumps.mixup_embeddings),
    "pretrain": Step(8, partial(_phase, "pretrain")),
    "finetune": Step(9, partial(_phase, "finetune")),
    "reward": Step(9, partial(_phase, "reward")),
    "import_model": Step(10, lambda e: [Import(e)] if e.imports else []),
    "format_for_decoding": Step(10, formatted_for_decoding),
    "decode": Step(10, decodings),
    "rerank": Step(11, _rerankings),
    "score": Step(12, _scorings),
    "pack": Step(13, lambda e: [Packing(e)]),
    "share": Step(13, lambda e: [Sharing(e)]),
    "ablation": Step(None, lambda e: [Ablation(e)]),
}


def statuses(experiment: Experiment, first: int, last: int) -> Iterator[tuple[str, bool | str]]:
    """For each step of these stages: whether it is current, or else what keeps it from knowing. Nothing is written."""
    for name, step in STEPS.items():
        if step.stage is not None and first <= step.stage <= last:
            try:
                yield name, all(output.is_current() for output in step.outputs(experiment))
            except AacError as error:
                yield name, str(error)


def log_of(name: str, experiment: Experiment, is_array: bool) -> Path:
    """Runs that may go side by side have different logs."""
    for phase in experiment.phases:
        if phase.name == name:
            return phase.folder / "train.log"
    folder = experiment.folder / "log"
    of_a_decoding = (STEPS[name].stage or 12) >= 10
    return (folder / experiment.inference_tag if of_a_decoding else folder) / f"{name}{'.JOB' * is_array}.log"
