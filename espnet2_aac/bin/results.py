"""Stage 12: write an experiment's RESULTS.md and print its scores."""

from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.results import write_results


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("results", __doc__)
    parser.add_argument("plan", type=Path)
    print(write_results(Experiment.load(parser.parse_args(words).plan)))


if __name__ == "__main__":
    main()
