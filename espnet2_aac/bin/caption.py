"""Caption audio files: WAV, FLAC, MP3, Ogg, Opus, AIFF, AAC, MP4 or WebM, of any length, rate and channel count."""

import argparse
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from espnet2_aac.bin.arguments import Input, add_model_options, find_inputs, load_captioner
from espnet2_aac.bin.caption_formats import FORMATS, Captioned, Format
from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.data.atomic import write_text
from espnet2_aac.errors import AacError
from espnet2_aac.inference.subtitles import SUBTITLES
from espnet2_aac.progress import progress

if TYPE_CHECKING:
    from espnet2_aac.audio.windows import Window

logger = logging.getLogger("espnet2_aac")


@command()
def main(words: Sequence[str] | None = None) -> None:
    args, inputs, failures = _parse(words), list[Input](), 0
    for argument in args.audio:
        try:
            inputs += find_inputs(argument)
        except AacError as error:
            print(f"Error: {error}", file=sys.stderr)
            failures += 1
    if args.format in SUBTITLES and len(inputs) > 1 and not args.output_dir:
        raise AacError(f"subtitles are those of one recording. For these {len(inputs)}, name an --output-dir")
    _require_distinct(inputs, FORMATS[args.format])
    if not inputs or _caption(inputs, args) or failures:
        raise SystemExit(1)


def _parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = new_parser("caption", __doc__)
    parser.add_argument(
        "audio", nargs="+", metavar="AUDIO", help="files, folders to search, a wav.scp, or - for standard input"
    )
    parser.add_argument(
        "--window",
        type=float,
        metavar="SECONDS",
        help="the most audio a caption (default: the model's limit)",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--format",
        choices=FORMATS,
        default="lines",
        help="srt and vtt are subtitles, csv is DCASE's, and kaldi is a text file (default: %(default)s)",
    )
    form.add_argument(
        "--json", dest="format", action="store_const", const="json", help="one object a line, with every candidate"
    )
    parser.add_argument("--output-dir", type=Path, metavar="DIR", help="write a file of subtitles for each recording")
    add_model_options(parser)
    args = parser.parse_args(words)
    if args.output_dir and args.format not in SUBTITLES:
        parser.error("--output-dir is for subtitles; add --format srt or --format vtt")
    if args.window is not None:
        from espnet2_aac.audio.windows import check_window

        check_window(args.window)
    return args


def _require_distinct(inputs: Sequence[Input], form: Format) -> None:
    if form.key is None:
        return
    seen: dict[str, Input] = {}
    for audio in inputs:
        if (first := seen.setdefault(key := form.key(audio), audio)) is not audio:
            raise AacError(
                f"{first.label} and {audio.label} would both be written as {key!r}. "
                "Caption them apart, or give them ids in a wav.scp"
            )


def _caption(inputs: Sequence[Input], args: argparse.Namespace) -> int:
    """Returns how many failed."""
    from espnet2_aac.inference.batches import caption_each, window_length

    if args.output_dir:
        args.output_dir.mkdir(parents=True, exist_ok=True)
    captioner, form, failures = load_captioner(args), FORMATS[args.format], 0
    seconds = window_length(captioner, args.window)
    encoding = None if args.format == "lines" else "utf-8"  # the others are files, whatever the terminal shows
    sys.stdout.reconfigure(encoding=encoding, errors="surrogateescape")  # type: ignore[union-attr]
    sys.stdout.write(form.header)
    recordings = (_sounding(audio, seconds, args.format in SUBTITLES) for audio in inputs)
    with progress(None, "files", total=len(inputs), bar_format="{l_bar}{bar}| {remaining} left") as bar:

        def advancing(captioned: Captioned, number: int) -> Captioned:
            for window, candidates in captioned:
                yield window, candidates
                bar.update(number + window.end / window.total_seconds - bar.n)

        for number, (audio, captioned) in enumerate(zip(inputs, caption_each(captioner, recordings), strict=True)):
            try:
                pieces = form.write(audio, advancing(captioned, number))
                if args.output_dir and form.key:
                    write_text(args.output_dir / form.key(audio), "".join(pieces))
                for piece in pieces:
                    bar.write(piece, sys.stdout, end="")
                    sys.stdout.flush()
            except AacError as error:
                bar.write(f"Error: {error}", sys.stderr)
                failures += 1
    return failures


def _sounding(audio: Input, seconds: float, drop_silence: bool) -> Iterator["Window"]:
    """Its windows. Digital silence gets a warning if it is captioned, or if it is all that there is."""
    count = silent = 0
    for window in audio.windows(seconds):
        count, silent = count + 1, silent + window.is_silent
        if not (drop_silence and window.is_silent):
            yield window
    if silent == count or (silent and not drop_silence):
        what = "is digital silence" if silent == count else f"{silent} of its {count} windows are digital silence"
        logger.warning("%s: %s, %s", audio.label, what, "so it has no cue" if drop_silence else "captioned as a sound")


if __name__ == "__main__":
    main()
