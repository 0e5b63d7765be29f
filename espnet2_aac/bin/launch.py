"""Run jobs in Kaldi's calling form. `cmd.sh` names this command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.jobs.job import parse_jobs, report_failures


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("launch", __doc__)
    parser.add_argument("--slurm", type=Path, metavar="CONFIG", help="submit with these sbatch options")
    parser.add_argument("--gpu", type=int, default=0, help="GPUs for each job")
    parser.add_argument("--num-threads", type=int, default=1, help="CPU cores for each job")
    parser.add_argument("call", nargs=argparse.REMAINDER, metavar="[JOB=1:N] LOG COMMAND...")
    args = parser.parse_args(words)

    jobs, log_pattern = parse_jobs(args.call)
    if args.slurm:
        from espnet2_aac.jobs.slurm import read_options, run_slurm

        failures = run_slurm(jobs, log_pattern, read_options(args.slurm, args.gpu), args.num_threads)
    else:
        from espnet2_aac.jobs.local import run_local

        failures = run_local(jobs)
    report_failures(failures, len(jobs))


if __name__ == "__main__":
    main()
