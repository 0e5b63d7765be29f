"""Several encoders side by side. Their tokens are brought to the first one's time axis and joined along features."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from espnet2_aac.config import Conf
from espnet2_aac.config.model import STREAMS, Stream, streams_of
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.encoders.base import AudioEncoder, build_encoder, encode_waves, pad, portable_conf, unpad
from espnet2_aac.pretrained import Asset


class Streams(AudioEncoder):
    """
    Args:
        streams: an `encoder` and its `encoder_conf` for each.
    """

    def __init__(self, streams: list[dict[str, Any]]) -> None:
        super().__init__()
        self.named = streams_of(STREAMS, {"streams": streams})
        self.members = [build_encoder(stream.encoder, stream.encoder_conf) for stream in self.named]
        self.streams = nn.ModuleList(self.members)
        self.all_bands = [getattr(member, "bands", 1) for member in self.members]
        self.sample_rate, self.bands = max(member.sample_rate for member in self.members), self.all_bands[0]

    @staticmethod
    def assets(conf: Conf) -> list[Asset]:
        return [asset for own in streams_of(STREAMS, conf) for asset in ENCODERS.assets(own.encoder, own.encoder_conf)]

    def output_size(self) -> int:
        return sum(member.output_size() for member in self.members)

    def portable_conf(self) -> Conf:
        pairs = zip(self.named, self.members, strict=True)
        return {"streams": [vars(Stream(own.encoder, portable_conf(m, own.encoder_conf))) for own, m in pairs]}

    def forward(self, wave: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """For a training loop, which has one wave of a clip. Dumps and decoding read the audio at each rate."""
        from torchaudio.functional import resample

        tokens = []
        for member in self.members:
            waves = [resample(clip, self.sample_rate, member.sample_rate) for clip in unpad(wave, lengths)]
            tokens.append(unpad(*member(*pad(waves))[:2]))
        return pad([join_streams(clip, self.all_bands) for clip in zip(*tokens, strict=True)])


def join_streams(tokens: Sequence[Tensor], bands: Sequence[int]) -> Tensor:
    """One clip's tokens (P_i, D_i) as (P_0, ΣD_i). Each of the first stream's steps gets the mean of the steps that it
    overlaps in another. A stream with other bands than the first's gives each band the mean of its own."""
    steps, joined = len(tokens[0]) // bands[0], [tokens[0]]
    for own, own_bands in zip(tokens[1:], bands[1:], strict=True):
        grid = own.unflatten(0, (-1, own_bands))
        grid = grid if own_bands == bands[0] else grid.mean(dim=1, keepdim=True)
        aligned = F.adaptive_avg_pool1d(grid.permute(1, 2, 0), steps).permute(2, 0, 1)
        joined.append(aligned.expand(-1, bands[0], -1).flatten(0, 1))
    return torch.cat(joined, dim=1)


def encode_sounds(
    encoder: Any, waves_at: Callable[[int], Iterable[np.ndarray]], device: str, arithmetic: AbstractContextManager[Any]
) -> Iterator[Tensor]:
    """The tokens of each clip, for any encoder. `waves_at` gives the clips at a sample rate."""
    if not isinstance(encoder, Streams):
        return encode_waves(encoder, waves_at(encoder.sample_rate), device, arithmetic)
    tokens = [encode_waves(member, waves_at(member.sample_rate), device, arithmetic) for member in encoder.members]
    return (join_streams(clip, encoder.all_bands) for clip in zip(*tokens, strict=True))
