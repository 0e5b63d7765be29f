"""Rank audio files, and the windows of long ones, by how well a description fits them. Silence is never a hit."""

import json
import sys
from collections.abc import Sequence

from espnet2_aac.bin.arguments import add_audio_options, add_model_options, find_inputs, load_captioner, one_line
from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.errors import AacError
from espnet2_aac.progress import progress


@command()
def main(words: Sequence[str] | None = None) -> None:
    """Print the best hits, and exit with status 1 if any file could not be read."""
    parser = new_parser("search", __doc__)
    parser.add_argument("query", metavar="QUERY", help='a description of the sound to find, such as "a dog barks"')
    add_audio_options(parser, "hit")
    parser.add_argument(
        "--top", type=int, default=10, metavar="N", help="how many hits to print (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print each hit as a JSON object on a line of its own")
    add_model_options(parser, decoding=False)
    parser.set_defaults(method="beam")  # which loads no fluency detector
    args = parser.parse_args(words)
    if args.top < 1:
        parser.error("--top must be at least 1")
    inputs = [audio for argument in args.audio for audio in find_inputs(argument)]

    from espnet2_aac.inference.search import cached_embedding, embeddings_key

    captioner = load_captioner(args)
    seconds = captioner.window_length(args.window)
    model_key = embeddings_key([args.model, *args.ensemble], args.precision)
    [query] = captioner.embed_text([args.query])
    hits, failures = [], 0
    for audio in (bar := progress(inputs, "files")):
        try:
            for window in audio.windows(seconds, args.track):
                if not window.is_silent:
                    similarity = float(query @ cached_embedding(captioner, model_key, window))
                    hits.append((similarity, audio.label, window.start, window.end, window.is_whole))
        except AacError as error:
            bar.write(f"Error: {error}", sys.stderr)
            failures += 1
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    for similarity, file, start, end, is_whole in sorted(hits, key=lambda hit: -hit[0])[: args.top]:
        if args.json:
            print(json.dumps({"file": file, "start": start, "end": end, "similarity": similarity}))
        else:
            print(f"{similarity:.3f}\t{one_line(file)}" + ("" if is_whole else f"\t{start:.1f}-{end:.1f} s"))
    if failures:
        raise SystemExit(1)
