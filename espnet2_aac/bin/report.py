"""Write the page for error analysis of a scored decoding, alone or beside another."""

from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("report", __doc__)
    parser.add_argument(
        "decoding", type=Path, metavar="DECODING", help="exp/TAG/decode/INFERENCE_TAG/SET, or a folder with only one"
    )
    parser.add_argument("--baseline", type=Path, metavar="DECODING", help="another system on the same clips")
    parser.add_argument("--copy-audio", action="store_true", help="into OUT_audio, so that the page can be sent")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.html")
    args = parser.parse_args(words)
    if args.output.suffix != ".html":
        parser.error(f"--output {args.output}: its name must end in .html")

    from espnet2_aac.scoring.report_audio import audio_folder
    from espnet2_aac.scoring.stored_report import write_stored_report

    write_stored_report(args.output, args.decoding, args.baseline, args.copy_audio)
    print(f"Wrote {args.output}" + (f". Send it with {audio_folder(args.output)}" if args.copy_audio else ""))


if __name__ == "__main__":
    main()
