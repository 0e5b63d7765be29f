"""Score a CSV of captions against a table of references, with confidence intervals."""

import json
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("score", __doc__)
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

    from espnet2_aac.scoring.csv_scores import score_csv
    from espnet2_aac.scoring.tables import score_table

    record = score_csv(args.candidates, args.references, args.metrics, args.baseline, args.encoding)
    print(json.dumps(record, indent=2) if args.json else score_table(record))


if __name__ == "__main__":
    main()
