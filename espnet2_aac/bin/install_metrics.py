"""Install what METEOR, SPICE and FENSE need: a Java, the jars, and FENSE's two models. Needs no root."""

from collections.abc import Sequence

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.errors import AacError


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("install-metrics", __doc__)
    parser.add_argument("--no-fense", action="store_true", help="leave out FENSE's models")
    args = parser.parse_args(words)

    from espnet2_aac.scoring.install import install_metrics

    if problems := install_metrics(models=not args.no_fense):
        raise AacError("\n".join(["some metrics stay unavailable; the others work.", *problems]))
    print("Installed.")


if __name__ == "__main__":
    main()
