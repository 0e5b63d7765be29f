"""Keeps the embeddings of audio from one search to the next, so that a new query runs no audio encoder."""

from collections.abc import Sequence

import numpy as np

from espnet2_aac.audio.clips import wave_digest
from espnet2_aac.audio.windows import Window
from espnet2_aac.cache.entries import cached_record, user_cache
from espnet2_aac.cache.keys import code_digest, digest, file_digest
from espnet2_aac.config.model import RELEASE_FILES
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.inference.captioner import Captioner
from espnet2_aac.model_io.card import CARD_FILE, parse_card
from espnet2_aac.model_io.files import locate_model, readers


def cached_embedding(captioner: Captioner, model_key: str, window: Window) -> np.ndarray:
    """Return a window's embedding (E,), from the user's cache if an earlier search computed it.

    Args:
        captioner: the model that embeds audio.
        model_key: the `embeddings_key` of that model.
        window: the audio.
    """
    key = digest(model_key, wave_digest(window.wave), window.sample_rate)
    path = user_cache("search") / model_key / f"{key}.json"
    record = cached_record(
        "search_cache", path, key, lambda: {"embedding": captioner.embed_audio([window])[0].tolist()}
    )
    return np.array(record["embedding"], np.float32)


def embeddings_key(sources: Sequence[str], precision: str | None) -> str:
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
