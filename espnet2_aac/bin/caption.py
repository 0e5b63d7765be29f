"""Caption audio files: WAV, FLAC, MP3, Ogg, Opus, AIFF, AAC, MP4 or WebM, of any length, rate and channel count."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.bin.model_options import add_model_options, load_captioner
from espnet2_aac.errors import AacError, listing
from espnet2_aac.fileio.containers import FORMAT_NAMES
from espnet2_aac.fileio.folders import search_folder
from espnet2_aac.fileio.sources import STANDARD_INPUT, open_source

if TYPE_CHECKING:
    from espnet2_aac.captioner import Caption


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("caption", __doc__)
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="files, folders to search, or - for standard input")
    parser.add_argument("--json", action="store_true", help="one object a line, with every candidate")
    add_model_options(parser)
    args = parser.parse_args(words)

    files, failures = _find_files(args.audio)
    if files:
        from espnet2_aac.fileio.audio import duration
        from espnet2_aac.progress import progress

        captioner = load_captioner(args)
        sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
        with progress(None, "files", total=len(files), bar_format="{l_bar}{bar}| {remaining} left") as bar:
            for number, file in enumerate(files):
                try:
                    with open_source(file) as source:  # once, since a pipe gives its bytes only once
                        seconds = duration(source)
                        for candidates in captioner.windows(source):
                            bar.write(_line(file, candidates, args.json, seconds > captioner.max_seconds), sys.stdout)
                            sys.stdout.flush()
                            bar.update(number + min(1, candidates[0].end / seconds) - bar.n)
                except AacError as error:
                    bar.write(f"Error: {error}", sys.stderr)
                    failures += 1
    if failures:
        raise SystemExit(1)


def _find_files(arguments: Sequence[str]) -> tuple[list[str], int]:
    """The files, and how many arguments named none."""
    files, failures = list[str](), 0
    for argument in arguments:
        is_folder = os.path.isdir(argument)
        if argument == STANDARD_INPUT or (os.path.exists(argument) and not is_folder):
            files.append(argument)
            continue
        found, others = search_folder(Path(argument)) if is_folder else ([], [])
        files += map(str, found)
        if others:
            names = listing((other.name for other in others), 3)
            print(f"{argument}: passed over {len(others)} file(s) without a suffix of audio: {names}", file=sys.stderr)
        if not found:
            cause = f"no {FORMAT_NAMES} file in this folder" if is_folder else "no such file or folder"
            print(f"Error: {argument}: {cause}", file=sys.stderr)
            failures += 1
    return files, failures


def _line(file: str, candidates: Sequence["Caption"], as_json: bool, in_windows: bool) -> str:
    best = candidates[0]
    if not as_json:
        file = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda control: repr(control[0])[1:-1], file)
        return f"{file}\t{best.start:.1f}-{best.end:.1f} s\t{best.text}" if in_windows else f"{file}\t{best.text}"
    listed = [{k: v for k, v in asdict(candidate).items() if k not in ("start", "end")} for candidate in candidates]
    return json.dumps({"file": file, "start": best.start, "end": best.end, "caption": best.text, "candidates": listed})


if __name__ == "__main__":
    main()
