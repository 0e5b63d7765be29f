"""Rank audio files, and the windows of long ones, by how well a description fits them."""

import json
import sys
from collections.abc import Sequence

from espnet2_aac.bin.arguments import add_model_options, find_inputs, load_captioner
from espnet2_aac.bin.caption_formats import escaped
from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.cache.keys import code_digest
from espnet2_aac.errors import AacError
from espnet2_aac.progress import progress


@command()
def main(words: Sequence[str] | None = None) -> None:
    parser = new_parser("search", __doc__)
    parser.add_argument("query", metavar="QUERY", help='such as "a dog barks"')
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="files, folders to search, or a wav.scp")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="results to print (default: %(default)s)")
    parser.add_argument("--window", type=float, metavar="SECONDS", help="default: the longest that the model takes")
    parser.add_argument("--json", action="store_true", help="one object a line")
    add_model_options(parser, decoding=False)
    parser.set_defaults(method="beam")  # which loads no fluency detector
    args = parser.parse_args(words)
    if args.top < 1:
        parser.error("--top must be at least 1")
    inputs = [audio for argument in args.audio for audio in find_inputs(argument)]

    from espnet2_aac.inference.batches import window_length
    from espnet2_aac.inference.search import SearchCache

    captioner = load_captioner(args)
    seconds, [query] = window_length(captioner, args.window), captioner.embed_text([args.query])
    cache = SearchCache(
        _identity([args.model, *args.ensemble], args.precision), lambda window: captioner.embed_audio([window])[0]
    )
    hits, failures = [], 0
    for audio in (bar := progress(inputs, "files")):
        try:
            hits += [
                (float(query @ cache.embedding(window)), audio.label, window.start, window.end, window.is_whole)
                for window in audio.windows(seconds)
            ]
        except AacError as error:
            bar.write(f"Error: {error}", sys.stderr)
            failures += 1
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    for similarity, file, start, end, is_whole in sorted(hits, key=lambda hit: -hit[0])[: args.top]:
        if args.json:
            print(json.dumps({"file": file, "start": start, "end": end, "similarity": similarity}))
        else:
            print(f"{similarity:.3f}\t{escaped(file)}" + ("" if is_whole else f"\t{start:.1f}-{end:.1f} s"))
    if failures:
        raise SystemExit(1)


def _identity(sources: Sequence[str], precision: str | None) -> str:
    """Of the weights, and of the cards, which hold the digests of encoders that lie beside them."""
    from espnet2_aac.cache.keys import digest, file_digest
    from espnet2_aac.config.model import RELEASE_FILES
    from espnet2_aac.encoders import ENCODERS
    from espnet2_aac.model_io.card import CARD_FILE, parse_card
    from espnet2_aac.model_io.files import locate_model, readers

    parts: list[object] = [precision]
    for path in map(locate_model, sources):
        parts.append(file_digest(path))
        if path.name == RELEASE_FILES[1]:
            parts.append(file_digest(path.with_name(RELEASE_FILES[0])))
        else:
            cards = [parse_card(*read(CARD_FILE)) for read in readers(path)]
            parts += [(card, code_digest(ENCODERS, card.encoder.name)) for card in cards]
    return digest(parts)


if __name__ == "__main__":
    main()
