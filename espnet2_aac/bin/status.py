"""For `aac.sh`: which steps are current. Nothing is written."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.recipe.configure import configure
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.steps import STEPS, statuses


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("status", __doc__)
    parser.add_argument("stages", type=int, nargs=2, metavar="STAGE", help="the first and the last")
    parser.add_argument("options", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--skippable", type=Path, metavar="PLAN", help="only name the steps before the first with work")
    args = parser.parse_args(words)

    if args.skippable:
        steps = statuses(Experiment.load(args.skippable), *args.stages)
        print(*(name for name, _ in itertools.takewhile(lambda step: step[1] is True, steps)))
        return
    after_work = False
    for name, status in statuses(configure(dict(option.split("=", 1) for option in args.options)), *args.stages):
        state = {True: "current", False: "to do"}.get(status) or ("waits" if after_work else f"stopped: {status}")  # type: ignore[arg-type]
        print(f"{STEPS[name].stage:2}  {name.replace('_', ' '):22}{state}")
        after_work |= status is not True


if __name__ == "__main__":
    main()
