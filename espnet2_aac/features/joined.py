"""The features of `encoder: streams`: each stream's own dump, joined as a clip is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from espnet2_aac.features.audio import Audio
from espnet2_aac.features.encoder_features import FeatureDump, Features
from espnet2_aac.fileio.ark import Matrix


@dataclass(frozen=True)
class JoinedFeatures:
    streams: Sequence[Features]
    bands: Sequence[int]

    def read(self) -> Matrix:
        import torch

        from espnet2_aac.encoders.streams import join_streams

        return join_streams([torch.from_numpy(stream.read()) for stream in self.streams], self.bands).numpy()


@dataclass(frozen=True)
class JoinedDumps:
    dumps: Sequence[FeatureDump]
    bands: Sequence[int]

    @property
    def missing(self) -> list[Audio]:
        return [clip for dump in self.dumps for clip in dump.missing]

    @cached_property
    def features(self) -> dict[str, JoinedFeatures]:
        each = [dump.features for dump in self.dumps]
        shared = [key for key in each[0] if all(key in own for own in each)]  # one may still have clips now left out
        return {key: JoinedFeatures([own[key] for own in each], self.bands) for key in shared}
