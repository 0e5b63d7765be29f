"""Test an audio encoder against the contract: shapes, lengths, padding, and staying unchanged while frozen."""

from collections.abc import Sequence

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.config import parse_assignments


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("check-encoder", __doc__)
    parser.add_argument("name", metavar="NAME", help="a built-in, an entry point, or package.module:Class")
    parser.add_argument("conf", nargs="*", metavar="KEY=VALUE", help="its encoder_conf")
    args = parser.parse_args(words)
    conf = parse_assignments(args.conf, "the arguments")

    from espnet2_aac.encoders.contract import check_encoder

    check_encoder(args.name, conf)
    print(f"{args.name} keeps the contract.")


if __name__ == "__main__":
    main()
