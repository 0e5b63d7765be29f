"""For `aac.sh`: do one step of an experiment, or say how many jobs could work on it."""

from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.step import job_device
from espnet2_aac.recipe.steps import build_step
from espnet2_aac.recipe.training import Training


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
        print(build_step(args.name, experiment, args.sets).pending())
    else:
        build_step(args.name, experiment, args.sets, job_device(args.gpu > 0, experiment.ngpu)).run(args.job, args.jobs)


if __name__ == "__main__":
    main()
