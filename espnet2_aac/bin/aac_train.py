"""Train a captioning model for one phase, as stages 8 and 9 of a recipe do."""

from collections.abc import Sequence

from espnet2_aac.bin.command import command
from espnet2_aac.tasks.options import parse_arguments


@command()
def main(words: Sequence[str] | None = None) -> None:
    """Run the command `aac_train` with these arguments, or with those of the process."""
    args = parse_arguments(words)

    from espnet2_aac.tasks.aac import AACTask

    AACTask.main(args)


if __name__ == "__main__":
    main()
