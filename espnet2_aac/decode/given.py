"""The decoder's score for captions that are given, not searched for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from espnet2_aac.decode.ensemble import EnsembleStepper
from espnet2_aac.encoders.base import pad
from espnet2_aac.errors import AacError
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.tf32 import full_fp32


@torch.no_grad()
@full_fp32()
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
