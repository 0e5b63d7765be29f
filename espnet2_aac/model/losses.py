"""What a loss term sees, and the paper's two: cross-entropy, and InfoNCE against the captions' embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from espnet2_aac.errors import AacError
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.model.decoder import Encoded


@dataclass(frozen=True)
class Forward:
    """A batch of B clips and C captions, and what the model made of it. Training has one caption a clip."""

    model: CaptionModel
    encoded: Encoded
    logits: Tensor  # (ΣL, vocabulary), caption after caption
    targets: Tensor  # (ΣL,), each caption's tokens and then EOS
    target_lengths: Tensor  # (C,)
    target_clips: Tensor  # (C,), the clip of each caption
    caption_embeddings: Tensor | None  # (B, E), of each clip's first caption
    references: Sequence[Sequence[str]] = ()  # all of each clip's captions, as text


@dataclass(frozen=True)
class CrossEntropy:
    """A mean over the batch's tokens."""

    label_smoothing: float

    def __call__(self, forward: Forward) -> Tensor:
        return F.cross_entropy(forward.logits.float(), forward.targets, label_smoothing=self.label_smoothing)


@dataclass(frozen=True)
class InfoNce:
    temperature: float

    def __call__(self, forward: Forward) -> Tensor:
        if forward.encoded.embedding is None or forward.caption_embeddings is None:
            raise AacError("the loss term info_nce needs an embedder")
        return info_nce(forward.encoded.embedding, forward.caption_embeddings, self.temperature)


def info_nce(audio: Tensor, captions: Tensor, temperature: float) -> Tensor:
    """The symmetric cross-entropy of the cosines of two (B, E) matrices, as a mean over the batch."""
    if audio.shape != captions.shape:
        raise AacError(f"the audio embeddings are {tuple(audio.shape)}, but the captions' are {tuple(captions.shape)}")
    with torch.autocast(audio.device.type, enabled=False):
        similarity = F.normalize(audio.float(), dim=1) @ F.normalize(captions.float(), dim=1).T / temperature
    own = torch.arange(len(audio), device=audio.device)
    return (F.cross_entropy(similarity, own) + F.cross_entropy(similarity.T, own)) / 2
