"""The commands `check-encoder` and `check-decoder`, which test a plug-in against its contract."""

from collections.abc import Sequence

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.config import parse_assignments


@command()
def check_encoder_command(words: Sequence[str] | None = None) -> None:
    """Check that an audio encoder gives the right shapes, ignores padding and stays unchanged while frozen."""
    parser = new_parser("check-encoder", check_encoder_command.__doc__)
    parser.add_argument("name", metavar="NAME", help="encoder to test: a built-in, an entry point, or module:Class")
    parser.add_argument("conf", nargs="*", metavar="KEY=VALUE", help="settings of the encoder, as in encoder_conf")
    args = parser.parse_args(words)
    conf = parse_assignments(args.conf, "the arguments")

    from espnet2_aac.model.contracts import check_encoder

    check_encoder(args.name, conf)
    print(f"{args.name} keeps the contract.")


@command()
def check_decoder_command(words: Sequence[str] | None = None) -> None:
    """Check that a decoder ignores padding and later tokens, and that decoding equals teacher forcing."""
    parser = new_parser("check-decoder", check_decoder_command.__doc__)
    parser.add_argument("name", metavar="NAME", help="decoder to test: a built-in, an entry point, or module:Class")
    parser.add_argument("conf", nargs="*", metavar="KEY=VALUE", help="settings of the decoder, as in decoder_conf")
    parser.add_argument("--width", type=int, default=192, help="width of the encoded audio (default: %(default)s)")
    args = parser.parse_args(words)
    conf = parse_assignments(args.conf, "the arguments")

    from espnet2_aac.model.contracts import check_decoder

    check_decoder(args.name, conf, args.width)
    print(f"{args.name} keeps the contract.")
