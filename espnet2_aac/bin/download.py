"""Stage 1, for a recipe's `local/download.sh`: fetch its corpora, or only say what is missing."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.corpora import Survey
from espnet2_aac.corpora.audiocaps import survey_audiocaps
from espnet2_aac.corpora.clotho import download_clotho, survey_clotho
from espnet2_aac.corpora.clotho_keywords import download_clotho_keywords, survey_clotho_keywords
from espnet2_aac.corpora.esc10 import download_esc10, survey_esc10

_FETCHED: dict[str, tuple[Callable[[Path, bool], Survey], Callable[[Path], None]]] = {
    "clotho": (survey_clotho, download_clotho),
    "clotho_keywords": (survey_clotho_keywords, download_clotho_keywords),
    "esc10": (survey_esc10, download_esc10),
}


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("download", __doc__)
    parser.add_argument("corpus", choices=(*_FETCHED, "audiocaps"))
    parser.add_argument("root", help="the user's copy, or 'downloads' to fetch it")
    parser.add_argument("downloads", type=Path, help="the folder that a fetched corpus goes into")
    parser.add_argument("--survey", action="store_true", help="fetch nothing; print sizes and problems as JSON")
    args = parser.parse_args(words)

    fetching = args.root == "downloads"
    root = args.downloads / args.corpus if fetching else Path(args.root)
    if args.survey:
        if args.corpus == "audiocaps":
            survey = survey_audiocaps(root if args.root else None)
        else:
            survey = _FETCHED[args.corpus][0](root, fetching)
        print(json.dumps(asdict(survey)))
    elif fetching and args.corpus != "audiocaps":
        _FETCHED[args.corpus][1](root)


if __name__ == "__main__":
    main()
