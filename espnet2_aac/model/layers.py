"""What the model's parts share."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Encoded:
    memory: Tensor  # (B, T, width), with positions
    lengths: Tensor  # (B,)
    embedding: Tensor | None  # (B, E), if the model has an embedding head


def init_weights(module: nn.Module) -> None:
    """N(0, 0.02²) and zero bias for every Linear and Embedding in `module`, as BART starts."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            nn.init.normal_(layer.weight, std=0.02)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(B, size), True at real positions and False at padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]
