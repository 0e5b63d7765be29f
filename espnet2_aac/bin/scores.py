"""Score a CSV of captions against a table of references, with confidence intervals.

Show the stored scores of many runs: a table for each set, a row for all runs that differ only in their seeds.

Write the page for error analysis of a scored decoding, alone or beside another.

Install what METEOR, SPICE and FENSE need: a Java, the jars, and FENSE's two models. Needs no root.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.data.atomic import write_text
from espnet2_aac.errors import AacError


@command()
def score_command(words: Sequence[str] | None = None) -> None:
    """Score a CSV of captions against a table of references, with confidence intervals."""
    parser = new_parser("score", score_command.__doc__)
    parser.add_argument("--candidates", type=Path, required=True, metavar="CSV", help="file_name,caption_predicted")
    parser.add_argument(
        "--references",
        type=Path,
        required=True,
        metavar="CSV",
        help="a wide or long table, a data directory, or a Kaldi text or captions file",
    )
    parser.add_argument("--baseline", type=Path, metavar="CSV", help="another system, to compare by a paired test")
    parser.add_argument(
        "--metrics",
        nargs="+",
        default=[],
        metavar="NAME",
        help="only these, such as cider_d (default: all that can run)",
    )
    parser.add_argument("--encoding", metavar="NAME", help="of the tables that are not UTF-8, such as cp1252 or utf-16")
    parser.add_argument("--json", action="store_true", help="print fractions, with each clip's scores")
    args = parser.parse_args(words)

    from espnet2_aac.metrics.score import score_csv
    from espnet2_aac.reports.tables import score_table

    record = score_csv(args.candidates, args.references, args.metrics, args.baseline, args.encoding)
    print(json.dumps(record, indent=2) if args.json else score_table(record))


_ROW = "a row's name, a pattern for tag/inference_tag such as 'seed*/beam', or a folder"


@command()
def compare_command(words: Sequence[str] | None = None) -> None:
    """Show the stored scores of many runs: a table for each set, a row for all runs that differ only in their seeds."""
    parser = new_parser("compare", compare_command.__doc__)
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="FOLDER", help="a work folder, an experiment or one decoding"
    )
    parser.add_argument("--set", action="append", default=[], help="only this set; may be repeated")
    parser.add_argument(
        "--metrics", nargs="+", default=[], metavar="NAME", help="such as cider_d (default: up to 3 that all runs have)"
    )
    parser.add_argument("--baseline", metavar="ROW", help=f"{_ROW} (default: the first row)")
    parser.add_argument(
        "--name",
        nargs=2,
        action="append",
        default=[],
        metavar=("ROW", "NAME"),
        help="rename a row; may be repeated, and named rows come first, in that order",
    )
    parser.add_argument("--json", action="store_true", help="print fractions, each seed's score and p-values")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write a line for each row and metric")
    parser.add_argument("--latex", type=Path, metavar="FILE", help="also write a tabular for each set")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the differences, as .png, .pdf or .svg")
    args = parser.parse_args(words)
    if args.plot and args.plot.suffix not in (".png", ".pdf", ".svg"):
        parser.error(f"--plot {args.plot}: its name must end in .png, .pdf or .svg")

    from espnet2_aac.reports.compare import compare
    from espnet2_aac.reports.compare_formats import as_csv, as_latex, as_markdown, write_plot

    tables = compare(args.folders, args.set, args.metrics, args.baseline, args.name)
    if args.csv:
        write_text(args.csv, as_csv(tables))
    if args.latex:
        write_text(args.latex, as_latex(tables))
    if args.plot:
        write_plot(tables, args.plot)
    print(json.dumps({"tables": list(map(asdict, tables))}, indent=2) if args.json else as_markdown(tables))


@command()
def report_command(words: Sequence[str] | None = None) -> None:
    """Write the page for error analysis of a scored decoding, alone or beside another."""
    parser = new_parser("report", report_command.__doc__)
    parser.add_argument(
        "decoding", type=Path, metavar="DECODING", help="exp/TAG/decode/INFERENCE_TAG/SET, or a folder with only one"
    )
    parser.add_argument("--baseline", type=Path, metavar="DECODING", help="another system on the same clips")
    parser.add_argument("--copy-audio", action="store_true", help="into OUT_audio, so that the page can be sent")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.html")
    args = parser.parse_args(words)
    if args.output.suffix != ".html":
        parser.error(f"--output {args.output}: its name must end in .html")

    from espnet2_aac.reports.report import audio_folder
    from espnet2_aac.reports.stored_report import write_stored_report

    write_stored_report(args.output, args.decoding, args.baseline, args.copy_audio)
    print(f"Wrote {args.output}" + (f". Send it with {audio_folder(args.output)}" if args.copy_audio else ""))


@command()
def install_metrics_command(words: Sequence[str] | None = None) -> None:
    """Install what METEOR, SPICE and FENSE need: a Java, the jars, and FENSE's two models. Needs no root."""
    parser = new_parser("install-metrics", install_metrics_command.__doc__)
    parser.add_argument("--no-fense", action="store_true", help="leave out FENSE's models")
    args = parser.parse_args(words)

    from espnet2_aac.metrics.install import install_metrics

    if problems := install_metrics(models=not args.no_fense):
        raise AacError("\n".join(["some metrics stay unavailable; the others work.", *problems]))
    print("Installed.")
