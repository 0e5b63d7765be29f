"""Stage 1: fetch the pretrained models, and report at once all that a later stage would fail on."""

from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.corpora import read_surveys
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.preflight import Preflight


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("check-setup", __doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--corpora", default="", help="what `local/download.sh --survey` printed")
    parser.add_argument("--gpu-failure", default="", help="what the job that checked the GPUs printed, if it failed")
    args = parser.parse_args(words)
    gpu_problem = args.gpu_failure.rpartition("Error: ")[2]
    Preflight(Experiment.load(args.plan), read_surveys(args.corpora), gpu_problem).run()


if __name__ == "__main__":
    main()
