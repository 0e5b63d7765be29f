"""For `aac.sh`: do one step of an experiment, or say how many jobs could work on it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.recipe import decoding, dumps
from espnet2_aac.recipe.ablation import Ablation
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.mixups import Mixups
from espnet2_aac.recipe.model_check import ModelCheck
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.recipe.packing import Packing
from espnet2_aac.recipe.reranking import Reranking
from espnet2_aac.recipe.scoring import Scoring
from espnet2_aac.recipe.step import Step, job_device
from espnet2_aac.recipe.training import Training


def _steps(experiment: Experiment, sets: Sequence[str], device: str) -> dict[str, Callable[[], Step]]:
    return {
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


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("step", __doc__)
    parser.add_argument("name")
    parser.add_argument("plan", type=Path, help="the experiment's plan")
    parser.add_argument("sets", nargs="*", help="to decode or rerank, in place of the plan's")
    parser.add_argument("--pending", action="store_true", help="only print how many jobs could work on it")
    parser.add_argument("--job", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--gpu", type=int, default=0)
    args = parser.parse_args(words)

    experiment = Experiment.load(args.plan)
    if args.name in ("pretrain", "finetune"):  # aac_train does their work
        print(Training(experiment, args.name).pending())
    elif args.pending:
        print(_steps(experiment, args.sets, "cpu")[args.name]().pending())
    else:
        _steps(experiment, args.sets, job_device(args.gpu > 0))[args.name]().run(args.job, args.jobs)


if __name__ == "__main__":
    main()
