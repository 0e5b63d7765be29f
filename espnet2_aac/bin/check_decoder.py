"""Test a decoder against the contract: it ignores padding and later tokens, and its stepper equals teacher forcing."""

from collections.abc import Sequence

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.config import parse_assignments


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("check-decoder", __doc__)
    parser.add_argument("name", metavar="NAME", help="a built-in, an entry point, or package.module:Class")
    parser.add_argument("conf", nargs="*", metavar="KEY=VALUE", help="its decoder_conf")
    parser.add_argument("--width", type=int, default=192, help="of the memory (default: %(default)s)")
    args = parser.parse_args(words)
    conf = parse_assignments(args.conf, "the arguments")

    from espnet2_aac.model.contract import check_decoder

    check_decoder(args.name, conf, args.width)
    print(f"{args.name} keeps the contract.")


if __name__ == "__main__":
    main()
