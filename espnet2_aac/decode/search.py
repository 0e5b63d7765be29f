"""From clips' features to their n-best lists of text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from espnet2_aac.decode.beam import beam_search
from espnet2_aac.decode.hypothesis import Hypothesis, NBest, TokenSequence
from espnet2_aac.decode.sampling import sample
from espnet2_aac.encoders.base import pad
from espnet2_aac.errors import AacError
from espnet2_aac.fileio.fingerprint import digest
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.settings.inference import InferenceConfig
from espnet2_aac.text import normalize_caption

type Detokenize = Callable[[Sequence[int]], str]


@torch.no_grad()
def search(
    model: CaptionModel,
    detokenize: Detokenize,
    features: Sequence[Tensor],
    audio_digests: Sequence[str],
    config: InferenceConfig,
) -> list[NBest]:
    """Decode clips of (P, D) features together. A clip's samples follow from its audio and the seed."""
    if config.search_conf.max_length > (model.decoder.max_tokens or config.search_conf.max_length):
        raise AacError(f"max_length is above the {model.decoder.max_tokens} positions of the decoder")
    encoded = model.encode(*pad(features))
    if not encoded.memory.isfinite().all():
        raise AacError("the model's output is NaN or infinite: its weights or the audio are damaged")
    if config.method == "beam":
        found = beam_search(model.decoder.start(encoded), config.beam_conf)
    else:
        seeds = [int(digest(config.seed, audio), 16) for audio in audio_digests]
        found = sample(model.decoder.start(encoded), config.sample_conf, seeds)
        found = [sorted(sequences, key=lambda sequence: -sequence.log_prob) for sequences in found]
    embeddings = [None] * len(found) if encoded.embedding is None else map(tuple, encoded.embedding.tolist())
    return [
        NBest(merge_duplicates(sequences, detokenize), embedding)
        for sequences, embedding in zip(found, embeddings, strict=True)
    ]


def merge_duplicates(sequences: Iterable[TokenSequence], detokenize: Detokenize) -> tuple[Hypothesis, ...]:
    """Sequences with the same normalised text become one, with the first one's score."""
    merged: dict[str, Hypothesis] = {}
    for sequence in sequences:
        text = normalize_caption(detokenize(sequence.tokens))
        first = merged.get(text) or Hypothesis(text, sequence.log_prob, sequence.log_prob, count=0)
        merged[text] = replace(first, count=first.count + sequence.count)
    if len(merged) > 1:
        merged.pop("", None)  # nothing but punctuation
    return tuple(merged.values())
