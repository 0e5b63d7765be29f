"""For `aac.sh`: check its options and configs, store them as the experiment's plan, and print that file's path."""

from collections.abc import Sequence

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.recipe.configure import configure
from espnet2_aac.recipe.experiment import PLAN_FILE
from espnet2_aac.recipe.training import Training
from espnet2_aac.recipe.variants import variant_of


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("configure", __doc__)
    parser.add_argument("options", nargs="+", metavar="NAME=VALUE")
    options = dict(option.split("=", 1) for option in parser.parse_args(words).options)

    experiment = configure(options)
    if ":" in options["variant"]:
        experiment = variant_of(experiment, *options["variant"].split(":", 1))
    for number, stage in (8, Training(experiment, "pretrain")), (9, Training(experiment, "finetune")):
        if int(options["stage"]) <= number <= int(options["stop_stage"]):
            stage.check_config()
    path = experiment.folder / ("variant.json" if options["variant"] else PLAN_FILE)
    experiment.save(path)
    print(path)


if __name__ == "__main__":
    main()
