"""Stage 14: build the DCASE package from experiments whose submission set has been captioned."""

import sys
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.submitting import check_submission, describe_systems, submit


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("submit", __doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("tags", nargs="*")
    parser.add_argument(
        "--check", action="store_true", help="before decoding: only check, and print each system's plan"
    )
    args = parser.parse_args(words)
    if args.check:
        systems = check_submission(Experiment.load(args.plan), args.tags)
        print(*describe_systems(systems), sep="\n", file=sys.stderr)
        print(*(system.save_for_run() for system in systems), sep="\n")
    else:
        print(submit(Experiment.load(args.plan), args.tags))


if __name__ == "__main__":
    main()
