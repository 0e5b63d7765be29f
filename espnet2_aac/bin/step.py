"""For `aac.sh`: bring one step of an experiment up to date."""

import sys
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.cache.results import Work
from espnet2_aac.data import formats
from espnet2_aac.jobs.start import Launcher
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.steps import STEPS, log_of, run_step
from espnet2_aac.train.progress import Display, read_progress


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("step", __doc__)
    parser.add_argument("name", choices=STEPS)
    parser.add_argument("plan", type=Path, help="the experiment's plan")
    parser.add_argument("sets", nargs="*", help="to decode or rerank, in place of the plan's")
    parser.add_argument("--cmd", default="", help="starts the jobs; by default the work is done here")
    parser.add_argument("--gpu", type=int, default=0, help="for each job")
    parser.add_argument("--threads", type=int, default=1, help="for each job")
    parser.add_argument("--jobs", type=int, help="at most so many, as an array; by default one")
    args = parser.parse_args(words)

    experiment = Experiment.load(args.plan)
    log = log_of(args.name, experiment, args.jobs is not None)
    work_file = experiment.folder / "plans" / f"{args.plan.stem}.{args.name}.json"

    def run_jobs(work: Work, locks: list[int]) -> None:
        formats.save_lines("work", work_file, [{"step": args.name, "sets": args.sets, "work": work}])
        is_training = any(phase.name == args.name for phase in experiment.phases)
        print(f"  {args.name.replace('_', ' ')}" + f" (log: {log})" * is_training, file=sys.stderr, flush=True)
        jobs = args.jobs and min(args.jobs, len(work))
        job = ["python3", "-m", "espnet2_aac.bin.job", str(args.plan), str(work_file), "--gpu", str(args.gpu)]
        job += ["--job", "JOB", "--jobs", str(jobs)] if jobs else []
        display = Display()
        watch = (lambda: display(read_progress(log.parent))) if is_training else None
        try:
            Launcher(args.cmd.split(), args.gpu, args.threads, watch).run(log, jobs, job, locks)
        finally:
            display.clear()

    # Two runs that share a log share the name of their Slurm jobs too, so they take turns.
    log_lock = experiment.folder / "plans" / f".{args.name}.{log.parent.name}.lock"
    run_step(args.name, lambda: Experiment.load(args.plan), args.sets, run_jobs if args.cmd else None, [log_lock])


if __name__ == "__main__":
    main()
