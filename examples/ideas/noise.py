"""An augmentation for espnet2_aac: white noise, on the wave in raw training and else on the encoder's tokens."""

import torch
from torch import Tensor


class Noise:
    def __init__(self, snr_db: float = 20.0) -> None:
        self.level = 10 ** (-snr_db / 20)

    def wave(self, wave: Tensor, sample_rate: int) -> Tensor:
        return wave + self.level * wave.std() * torch.randn_like(wave)

    def tokens(self, grid: Tensor) -> Tensor:
        return grid + self.level * grid.std() * torch.randn_like(grid)
