"""Stages 4 and 7: the frozen encoder's output in Kaldi ark files."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from espnet2_aac.errors import AacError
from espnet2_aac.features.audio import Audio, AudioDump
from espnet2_aac.features.shards import ShardedStep
from espnet2_aac.fileio.ark import Matrix, append_matrix
from espnet2_aac.fileio.atomic import atomic_open
from espnet2_aac.fileio.audio import read_audio
from espnet2_aac.fileio.datadir import read_mapping, write_table
from espnet2_aac.fileio.formats import Record


def encode_clips(encoder: Any, clips: Sequence[Audio], device: str) -> Iterator[Matrix]:
    from espnet2_aac.encoders.base import encode_waves

    waves = (read_audio(clip.path, encoder.sample_rate) for clip in clips)
    for clip, features in zip(clips, encode_waves(encoder, waves, device), strict=True):
        if not np.isfinite(matrix := features.float().cpu().numpy()).all():
            raise AacError(f"{clip.path}: the encoder's output for clip {clip.id} is NaN or infinite")
        yield matrix


class FeatureDump(ShardedStep[Audio]):
    name = "features"
    outputs = ("feats.scp", "utt2num_frames")
    stage = "4 (7 for mix-ups)"
    payload_suffix = ".ark"

    def __init__(
        self, audio: AudioDump[Any], folder: Path, bits: int, load_encoder: Callable[[], Any], device: str
    ) -> None:
        """`folder` is named after the encoder, so the shards need not be."""
        self.audio, self.folder, self.bits = audio, folder, bits
        self.keeps_other_shards = audio.keeps_other_shards
        self._load_encoder, self._device = load_encoder, device

    def locations(self) -> dict[str, str]:
        """`path:offset` by id, of the finished dump."""
        self.require()
        return read_mapping(self.folder / "feats.scp")

    def items(self) -> list[Audio]:
        return sorted(self.audio.clips.values(), key=lambda clip: (-clip.samples, clip.id))

    def identify(self, items: Sequence[Audio]) -> object:
        return self.bits, [(clip.id, clip.digest) for clip in items]

    def compute(self, items: Sequence[Audio], payload: Path) -> list[Record]:
        features = encode_clips(self._load_encoder(), items, self._device)
        with atomic_open(payload) as ark:
            return [
                {
                    "id": clip.id,
                    "location": f"shards/{payload.name}:{append_matrix(ark, clip.id, matrix, self.bits)}",
                    "frames": len(matrix),
                }
                for clip, matrix in zip(items, features, strict=True)
            ]

    def merge(self, records: list[Record]) -> None:
        write_table(self.folder / "utt2num_frames", ((r["id"], r["frames"]) for r in records))
        write_table(self.folder / "feats.scp", ((r["id"], self.folder.absolute() / r["location"]) for r in records))
