"""From clips' features to their n-best lists of text.

A stepper over steppers, whose next-token probabilities are averaged.

The decoder's score for captions that are given, not searched for.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from espnet2_aac.cache.keys import digest
from espnet2_aac.config.inference import InferenceConfig
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.decode.beam import beam_search
from espnet2_aac.decode.hypothesis import Hypothesis, NBest, TokenSequence
from espnet2_aac.decode.sampling import sample
from espnet2_aac.devices import inference_kernels
from espnet2_aac.encoders.base import pad
from espnet2_aac.errors import AacError
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.model.decoder import Encoded, Stepper


class EnsembleStepper(Stepper):
    def __init__(self, members: Sequence[Stepper], encoded: Encoded) -> None:
        super().__init__(encoded, members[0].eos_id)
        self._members = members

    def log_probs(self) -> Tensor:
        members = torch.stack([member.log_probs() for member in self._members])
        top = members.amax(dim=0).clamp(min=torch.finfo(members.dtype).min)
        # Summed in fp64, so that neither the members' order nor a member that is there twice changes a result.
        return top + (members - top).exp().mean(dim=0, dtype=torch.float64).log().float()

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        super().extend(parents, tokens)
        for member in self._members:
            member.extend(parents, tokens)


type Detokenize = Callable[[Sequence[int]], str]


@torch.no_grad()
@inference_kernels()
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
@inference_kernels()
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


@torch.no_grad()
@inference_kernels()
def force(
    models: Sequence[CaptionModel], features: Sequence[Tensor], targets: Sequence[Sequence[int]]
) -> tuple[list[float], list[float] | None]:
    """Each target's mean log-probability, and the audio's embedding. `features` are one clip's (P, D), by model."""
    longest = max(map(len, targets))
    if longest > (limit := min(model.decoder.max_tokens or longest for model in models)):
        raise AacError(f"a caption has {longest} tokens, and the decoder takes {limit}")
    encoded = [model.encode(*pad([clip])) for model, clip in zip(models, features, strict=True)]
    steppers = [model.decoder.start(own) for model, own in zip(models, encoded, strict=True)]
    stepper = steppers[0] if len(steppers) == 1 else EnsembleStepper(steppers, encoded[0])
    totals, rows = [0.0] * len(targets), dict.fromkeys(range(len(targets)), 0)  # the prefix of each that goes on
    for place in range(longest):
        log_probs = stepper.log_probs().cpu()
        for index, row in rows.items():
            totals[index] += float(log_probs[row, targets[index][place]])
        if live := [index for index in rows if place + 1 < len(targets[index])]:
            stepper.extend(torch.tensor([rows[i] for i in live]), torch.tensor([targets[i][place] for i in live]))
        rows = {index: row for row, index in enumerate(live)}
    parts = [own.embedding[0] for own in encoded if own.embedding is not None]
    embedding = torch.cat(parts).tolist() if len(parts) == len(models) else None
    return [total / len(target) for total, target in zip(totals, targets, strict=True)], embedding
