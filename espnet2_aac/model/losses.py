"""The paper's multitask loss: cross-entropy plus InfoNCE against the captions' embeddings."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from espnet2_aac.errors import AacError
from espnet2_aac.settings.training import LossConf


@dataclass(frozen=True)
class Losses:
    total: Tensor
    cross_entropy: Tensor
    info_nce: Tensor | None
    accuracy: Tensor  # of the next token


def info_nce(audio: Tensor, captions: Tensor, temperature: float) -> Tensor:
    """The symmetric cross-entropy of the cosines of two (B, E) matrices, as a mean over the batch."""
    if audio.shape != captions.shape:
        raise AacError(f"the audio embeddings are {tuple(audio.shape)}, but the captions' are {tuple(captions.shape)}")
    with torch.autocast(audio.device.type, enabled=False):
        similarity = F.normalize(audio.float(), dim=1) @ F.normalize(captions.float(), dim=1).T / temperature
    own = torch.arange(len(audio), device=audio.device)
    return (F.cross_entropy(similarity, own) + F.cross_entropy(similarity.T, own)) / 2


def multitask_loss(
    logits: Tensor, targets: Tensor, audio: Tensor | None, captions: Tensor | None, conf: LossConf
) -> Losses:
    """`logits` (tokens, vocabulary) predict `targets`. A model without an embedding head has no `audio`."""
    cross_entropy = F.cross_entropy(logits.float(), targets, label_smoothing=conf.label_smoothing)
    accuracy = (logits.detach().max(dim=1).indices == targets).float().mean()
    if audio is None:
        return Losses(cross_entropy, cross_entropy, None, accuracy)
    if captions is None:
        raise AacError("the model has an embedding head, but the batch has no caption embeddings")
    contrastive = info_nce(audio, captions, conf.infonce_temperature)
    return Losses(cross_entropy + conf.infonce_weight * contrastive, cross_entropy, contrastive, accuracy)
