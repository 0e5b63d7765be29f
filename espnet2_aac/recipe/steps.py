"""The steps by the names that `aac.sh` calls them. Training has a command of its own."""

from collections.abc import Callable, Sequence

from espnet2_aac.recipe import decoding, dumps
from espnet2_aac.recipe.ablation import Ablation
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.mixups import Mixups
from espnet2_aac.recipe.model_check import ModelCheck
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.recipe.packing import Packing
from espnet2_aac.recipe.reranking import Reranking
from espnet2_aac.recipe.scoring import Scoring
from espnet2_aac.recipe.step import Step


def build_step(name: str, experiment: Experiment, sets: Sequence[str] = (), device: str = "cpu") -> Step:
    """`sets` are decoded or reranked in place of the experiment's own."""
    steps: dict[str, Callable[[], Step]] = {
        "format_audio": lambda: dumps.format_audio(experiment),
        "check_model": lambda: ModelCheck(experiment, device),
        "dump_features": lambda: dumps.dump_features(experiment, device),
        "embed_captions": lambda: dumps.embed_captions(experiment, device),
        "mixups": lambda: Mixups(experiment, device),
        "mix_audio": lambda: dumps.mix_audio(experiment),
        "dump_mixup_features": lambda: dumps.dump_mixup_features(experiment, device),
        "embed_mixup_captions": lambda: dumps.embed_mixup_captions(experiment, device),
        "import_model": lambda: ModelSource(experiment),
        "format_for_decoding": lambda: decoding.format_for_decoding(experiment, sets or experiment.decoded_sets),
        "decode": lambda: decoding.decode(experiment, sets or experiment.decoded_sets, device),
        "rerank": lambda: Reranking(experiment, sets or experiment.test_sets, device),
        "score": lambda: Scoring(experiment),
        "pack": lambda: Packing(experiment),
        "ablation": lambda: Ablation(experiment, device),
    }
    return steps[name]()
