"""One job of a step: make its share of the work."""

from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.data import formats
from espnet2_aac.jobs.job import job_device
from espnet2_aac.progress import progress
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.steps import STEPS


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("job", __doc__)
    parser.add_argument("plan", type=Path, help="the experiment's plan")
    parser.add_argument("work", type=Path, help="the step's list of work")
    parser.add_argument("--job", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--gpu", type=int, default=0)
    args = parser.parse_args(words)

    experiment, listed = Experiment.load(args.plan), formats.load("work", args.work)
    outputs = STEPS[listed["step"]].outputs(experiment, *listed["sets"])
    device = job_device(args.job, max(experiment.ngpu, 1)) if args.gpu else "cpu"
    share = listed["work"][args.job - 1 :: args.jobs]
    clips = sum(len(piece) for _, piece in share)
    with progress(None, f"{listed['step']} {args.job}/{args.jobs}", show=clips > 0, total=clips) as bar:
        for index, piece in share:
            outputs[index].make(piece, device)
            bar.update(len(piece))


if __name__ == "__main__":
    main()
