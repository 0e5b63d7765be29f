"""For `aac.sh`: check its options and configs, store them as the run's plan, and print that file's path."""

from collections.abc import Sequence

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.recipe.configure import configure
from espnet2_aac.recipe.experiment import PLAN_FILE
from espnet2_aac.recipe.steps import prepare_run


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("configure", __doc__)
    parser.add_argument("options", nargs="+", metavar="NAME=VALUE")
    options = dict(option.split("=", 1) for option in parser.parse_args(words).options)

    experiment = configure(options)
    prepare_run(experiment, int(options["stage"]), int(options["stop_stage"]))
    if not options["variant"]:
        experiment.save(experiment.folder / PLAN_FILE)
    print(experiment.save_for_run())


if __name__ == "__main__":
    main()
