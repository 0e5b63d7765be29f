"""In place of an encoder, where the features are a user's own (`feats_type: extracted`)."""

from torch import Tensor

from espnet2_aac.encoders.base import AudioEncoder
from espnet2_aac.errors import AacError
from espnet2_aac.settings.model import NO_AUDIO


class Extracted(AudioEncoder):
    """It is given features (B, P, size), and hands them on."""

    sample_rate = NO_AUDIO

    def __init__(self, size: int, bands: int = 1) -> None:
        super().__init__()
        self._size, self.bands = size, bands

    def output_size(self) -> int:
        return self._size

    def forward(self, wave: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if wave.ndim != 3:
            raise AacError("the encoder 'extracted' takes the features of a feats.scp, and no audio")
        if wave.size(2) != self._size:
            raise AacError(f"the matrices of feats.scp have {wave.size(2)} columns, and the model takes {self._size}")
        if (lengths % self.bands).any():
            raise AacError(f"the rows of a matrix of feats.scp are no multiple of bands ({self.bands}) in encoder_conf")
        return wave, lengths
