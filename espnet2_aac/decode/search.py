"""From clips' features to their n-best lists of text."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from espnet2_aac.decode.beam import beam_search
from espnet2_aac.decode.ensemble import EnsembleStepper
from espnet2_aac.decode.hypothesis import Hypothesis, NBest, TokenSequence
from espnet2_aac.decode.sampling import sample
from espnet2_aac.encoders.base import pad
from espnet2_aac.errors import AacError
from espnet2_aac.fileio.fingerprint import digest
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.settings.inference import InferenceConfig
from espnet2_aac.text import normalize_caption
from espnet2_aac.tf32 import full_fp32

type Detokenize = Callable[[Sequence[int]], str]


@torch.no_grad()
@full_fp32()
def search(
    models: Sequence[CaptionModel],
    detokenize: Detokenize,
    features: Sequence[Sequence[Tensor]],
    audio_digests: Sequence[str],
    config: InferenceConfig,
) -> list[NBest]:
    """Decode clips together, with each model's (P, D) features. A clip's samples follow from its audio and the seed."""
    limit = min(model.decoder.max_tokens or math.inf for model in models)
    if config.search_conf.max_length > limit:
        raise AacError(f"max_length is {config.search_conf.max_length}, but the decoder has {limit} positions")
    encoded = [model.encode(*pad(clips)) for model, clips in zip(models, features, strict=True)]
    if not all(own.memory.isfinite().all() for own in encoded):
        raise AacError("the model's output is NaN or infinite: its weights or the audio are damaged")
    steppers = [model.decoder.start(own) for model, own in zip(models, encoded, strict=True)]
    stepper = steppers[0] if len(steppers) == 1 else EnsembleStepper(steppers, encoded[0])
    if config.method == "beam":
        found = beam_search(stepper, config.beam_conf)
    else:
        found = sample(stepper, config.sample_conf, [int(digest(config.seed, audio), 16) for audio in audio_digests])
        found = [sorted(sequences, key=lambda sequence: -sequence.log_prob) for sequences in found]
    parts = [own.embedding for own in encoded if own.embedding is not None]
    embeddings = map(tuple, torch.cat(parts, dim=1).tolist()) if len(parts) == len(models) else [None] * len(found)
    return [
        NBest(merge_duplicates(sequences, detokenize), embedding)
        for sequences, embedding in zip(found, embeddings, strict=True)
    ]


@torch.no_grad()
@full_fp32()
def audio_embedding(model: CaptionModel, features: Tensor) -> np.ndarray:
    """(E,), of one clip's features (P, D)."""
    embedding = model.encode(*pad([features])).embedding
    if embedding is None or not embedding.isfinite().all():
        raise AacError("the model gives no finite audio embedding: its weights or the audio are damaged")
    return embedding[0].cpu().numpy()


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
