"""An augmentation that leaves out steps of the encoder's output, such as some of a clip's keywords."""

import torch
from torch import Tensor

from espnet2_aac.errors import AacError


class TokenDropout:
    def __init__(self, share: float = 0.2, min_steps: int = 1) -> None:
        """Each step goes with the probability `share`, but `min_steps` stay, as the downsampler's kernel needs."""
        if not 0 <= share < 1 or min_steps < 1:
            raise AacError("augmentations_conf of token_dropout: share must be from 0 to below 1, min_steps above 0")
        self._share, self._min_steps = share, min_steps

    def tokens(self, grid: Tensor) -> Tensor:
        """(steps, bands, D) to as many steps or fewer, in their order."""
        luck = torch.rand(len(grid))
        luck[luck.topk(min(self._min_steps, len(grid))).indices] = 1
        return grid[luck >= self._share]
