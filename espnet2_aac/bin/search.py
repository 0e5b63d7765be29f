"""Rank audio files, and the windows of long ones, by how well a description fits them. Silence is never a hit."""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from espnet2_aac.audio.clips import wave_digest
from espnet2_aac.audio.windows import Window
from espnet2_aac.bin.arguments import add_audio_options, add_model_options, find_inputs, load_captioner, one_line
from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.cache.entries import cached_record, user_cache
from espnet2_aac.cache.keys import code_digest, digest, file_digest
from espnet2_aac.config.model import RELEASE_FILES
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError
from espnet2_aac.model_io.card import CARD_FILE, parse_card
from espnet2_aac.model_io.files import locate_model, readers
from espnet2_aac.progress import progress

if TYPE_CHECKING:
    from espnet2_aac.inference.captioner import Captioner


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

    captioner = load_captioner(args)
    seconds = captioner.window_length(args.window)
    model_key = _embeddings_key([args.model, *args.ensemble], args.precision)
    [query] = captioner.embed_text([args.query])
    hits, failures = [], 0
    for audio in (bar := progress(inputs, "files")):
        try:
            for window in audio.windows(seconds, args.track):
                if not window.is_silent:
                    similarity = float(query @ _cached_embedding(captioner, model_key, window))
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


def _cached_embedding(captioner: "Captioner", model_key: str, window: Window) -> np.ndarray:
    """Return a window's embedding (E,), from the user's cache if an earlier search computed it.

    Args:
        captioner: the model that embeds audio.
        model_key: the `_embeddings_key` of that model.
        window: the audio.
    """
    key = digest(model_key, wave_digest(window.wave), window.sample_rate)
    path = user_cache("search") / model_key / f"{key}.json"
    record = cached_record(
        "search_cache", path, key, lambda: {"embedding": captioner.embed_audio([window])[0].tolist()}
    )
    return np.array(record["embedding"], np.float32)


def _embeddings_key(sources: Sequence[str], precision: str | None) -> str:
    """Return a digest of all that decides a model's embeddings: its weights, its encoder and the precision."""
    parts: list[object] = [precision]
    for path in map(locate_model, sources):
        parts.append(file_digest(path))
        if path.name == RELEASE_FILES[1]:
            parts.append(file_digest(path.with_name(RELEASE_FILES[0])))
        else:
            cards = [parse_card(*read(CARD_FILE)) for read in readers(path)]
            parts += [(card, code_digest(ENCODERS, card.encoder.name)) for card in cards]
    return digest(parts)
