"""Stage 1, where the GPU jobs will run: are there enough GPUs, and do they compute?"""

from collections.abc import Sequence

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.errors import AacError


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("check-gpu", __doc__)
    parser.add_argument("count", type=int)
    count = parser.parse_args(words).count

    import torch

    from espnet2_aac.devices import OTHER_BUILD, usable_device

    way_out = "On a cluster, choose Slurm in cmd.sh. To use the CPU, give --ngpu 0"
    if (found := torch.cuda.device_count()) < count:
        hint = "" if found else f". {OTHER_BUILD}"  # with too old a driver, it finds none
        raise AacError(f"{count} asked for, and PyTorch finds {found}. {way_out}{hint}")
    try:
        for index in range(count):
            usable_device(f"cuda:{index}")
    except AacError as error:
        raise AacError(f"{error}. {way_out}") from error


if __name__ == "__main__":
    main()
