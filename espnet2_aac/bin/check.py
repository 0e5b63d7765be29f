"""Test an audio encoder against the contract: shapes, lengths, padding, and staying unchanged while frozen.

Test a decoder against the contract: it ignores padding and later tokens, and its stepper equals teacher forcing.
"""

from collections.abc import Sequence

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.config import parse_assignments


@command()
def check_encoder_command(words: Sequence[str] | None = None) -> None:
    """Test an audio encoder against the contract: shapes, lengths, padding, and staying unchanged while frozen."""
    parser = new_parser("check-encoder", check_encoder_command.__doc__)
    parser.add_argument("name", metavar="NAME", help="a built-in, an entry point, or package.module:Class")
    parser.add_argument("conf", nargs="*", metavar="KEY=VALUE", help="its encoder_conf")
    args = parser.parse_args(words)
    conf = parse_assignments(args.conf, "the arguments")

    from espnet2_aac.model.contracts import check_encoder

    check_encoder(args.name, conf)
    print(f"{args.name} keeps the contract.")


@command()
def check_decoder_command(words: Sequence[str] | None = None) -> None:
    """Check that a decoder ignores padding and later tokens, and that its stepper equals teacher forcing."""
    parser = new_parser("check-decoder", check_decoder_command.__doc__)
    parser.add_argument("name", metavar="NAME", help="a built-in, an entry point, or package.module:Class")
    parser.add_argument("conf", nargs="*", metavar="KEY=VALUE", help="its decoder_conf")
    parser.add_argument("--width", type=int, default=192, help="of the memory (default: %(default)s)")
    args = parser.parse_args(words)
    conf = parse_assignments(args.conf, "the arguments")

    from espnet2_aac.model.contracts import check_decoder

    check_decoder(args.name, conf, args.width)
    print(f"{args.name} keeps the contract.")
