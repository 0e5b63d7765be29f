"""Stages 4 and 7: the frozen encoder's output in Kaldi ark files.

The features of `encoder: streams`: each stream's own dump, joined as a clip is read.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from espnet2_aac.audio.clips import Wave, read_clip
from espnet2_aac.cache.shards import ShardedResult, discarding_if_damaged
from espnet2_aac.data.ark import Matrix, append_matrix, read_matrix
from espnet2_aac.data.atomic import atomic_open
from espnet2_aac.data.datadir import Clip, format_table
from espnet2_aac.data.formats import Record
from espnet2_aac.dumps.audio import Audio, AudioDump
from espnet2_aac.errors import AacError

LOSSLESS_BITS = 32


@dataclass(frozen=True)
class Features:
    location: str  # `path:offset`
    checksum: int | None  # None if it is not known
    shard_file: Path
    stage: int

    def read(self) -> Matrix:
        with discarding_if_damaged(self.shard_file, self.stage):
            return read_matrix(self.location, self.checksum)


def encode_clips(
    encoder: Any, clips: Sequence[Audio], device: str, precision: str, originals: Sequence[Clip] = ()
) -> Iterator[Matrix]:
    """A stream whose sample rate is not that of `clips` reads the `originals`."""
    from espnet2_aac.encoders.streams import encode_sounds
    from espnet2_aac.model.precision import Arithmetic

    def waves_at(rate: int) -> Iterator[Wave]:
        by_id = {clip.id: clip for clip in originals}
        return (clip.read() if clip.sample_rate == rate else read_clip(by_id[clip.id], rate).wave for clip in clips)

    encoded = encode_sounds(encoder, waves_at, device, Arithmetic(precision, device))
    for clip, features in zip(clips, encoded, strict=True):
        if not np.isfinite(matrix := features.float().cpu().numpy()).all():
            raise AacError(f"{clip.path}: the encoder's output for clip {clip.id} is NaN or infinite")
        yield matrix


def longest_first(audio: AudioDump[Any]) -> list[Audio]:
    """So that a batch holds clips of like length."""
    return sorted(audio.clips.values(), key=lambda clip: (-clip.samples, clip.id))


class FeatureDump(ShardedResult[Audio]):
    name = "features"
    payload_suffix = ".ark"
    fields = frozenset({"id", "location", "frames"})

    def __init__(
        self,
        audio: AudioDump[Any],
        root: Path,
        bits: int,
        precision: str,
        load_encoder: Callable[[str], Any],
        left_out: Collection[str],
    ) -> None:
        """`root` is named after the encoder and `precision`, so the records need not be."""
        super().__init__(root / audio.folder.name, root / audio.pool.name)
        self._audio, self._bits, self._load_encoder, self._left_out = audio, bits, load_encoder, left_out
        self._precision, self.stage = precision, max(4, audio.stage)

    @cached_property
    def features(self) -> dict[str, Features]:
        """Of the finished dump, by id."""
        records, pool = self.require(), self.pool.absolute()
        files = {name: self.shard_file(name) for name in self.shards}
        return {
            key: Features(f"{pool}/{record['location']}", record.get("checksum"), files[record["shard"]], self.stage)
            for key, record in records.items()
        }

    def list_items(self) -> list[Audio]:
        return longest_first(self._audio)

    def is_wanted(self, item: Audio) -> bool:
        return item.id not in self._left_out

    def identify(self, items: Sequence[Audio]) -> object:
        return self.identities(items)[0]

    def identities(self, items: Sequence[Audio]) -> list[object]:
        """A lossless dump serves training too."""
        clips = [(clip.id, clip.digest) for clip in items]
        return [(bits, clips) for bits in dict.fromkeys((self._bits, LOSSLESS_BITS))]

    def compute(self, items: Sequence[Audio], payload: Path, device: str) -> list[Record]:
        records, matrices = [], encode_clips(self._load_encoder(device), items, device, self._precision)
        with atomic_open(payload) as ark:
            for clip, matrix in zip(items, matrices, strict=True):
                offset, checksum = append_matrix(ark, clip.id, matrix, self._bits)
                location = f"shards/{payload.name}:{offset}"
                records.append({"id": clip.id, "location": location, "frames": len(matrix), "checksum": checksum})
        return records

    def tables(self) -> dict[str, str]:
        return {
            "utt2num_frames": format_table(((key, r["frames"]) for key, r in self.records.items()), self.folder),
            "feats.scp": format_table(((key, own.location) for key, own in self.features.items()), self.folder),
        }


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
