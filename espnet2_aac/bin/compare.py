"""Show the stored scores of many runs: a table for each set, a row for all runs that differ only in their seeds."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.fileio.atomic import write_text

_ROW = "a row's name, a pattern for tag/inference_tag such as 'seed*/beam', or a folder"


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("compare", __doc__)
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

    from espnet2_aac.scoring.compare.table import compare
    from espnet2_aac.scoring.compare.writing import as_csv, as_latex, as_markdown, write_plot

    tables = compare(args.folders, args.set, args.metrics, args.baseline, args.name)
    if args.csv:
        write_text(args.csv, as_csv(tables))
    if args.latex:
        write_text(args.latex, as_latex(tables))
    if args.plot:
        write_plot(tables, args.plot)
    print(json.dumps({"tables": list(map(asdict, tables))}, indent=2) if args.json else as_markdown(tables))


if __name__ == "__main__":
    main()
