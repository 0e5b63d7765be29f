"""Stage 7: each mix-up's audio, with one gain and offset, which follow from its id."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from espnet2_aac.errors import AacError, listing
from espnet2_aac.features.audio import Audio, AudioDump, FormattedAudio
from espnet2_aac.fileio.audio import read_audio, wave_digest, write_audio
from espnet2_aac.fileio.fingerprint import digest
from espnet2_aac.fileio.formats import Record
from espnet2_aac.mixup.audio import mix_waves
from espnet2_aac.mixup.directory import MIXUPS_FILE, read_mixups


@dataclass(frozen=True)
class Mixture:
    id: str
    first: Audio
    second: Audio


class MixedAudio(AudioDump[Mixture]):
    stage = 7
    keeps_other_shards = True

    def __init__(self, data_dir: Path, folder: Path, pool: Path, source: FormattedAudio) -> None:
        super().__init__(folder, pool)
        self._data_dir, self._source, self.sample_rate = data_dir, source, source.sample_rate

    def list_items(self) -> list[Mixture]:
        pairs, sources = {m.id: m.clips for m in read_mixups(self._data_dir / MIXUPS_FILE)}, self._source.clips
        if unknown := sorted({clip for pair in pairs.values() for clip in pair} - sources.keys()):
            raise AacError(
                f"{self._data_dir}: mixes clips that the training set lacks ({listing(unknown, 3)}). Run stage 6"
            )
        return [Mixture(key, sources[first], sources[second]) for key, (first, second) in pairs.items()]

    def identify(self, items: Sequence[Mixture]) -> object:
        return [(item.id, item.first.digest, item.second.digest) for item in items]

    def stored_digest(self, record: Record) -> str | None:
        return record.get("stored_digest")

    def compute(self, items: Sequence[Mixture], payload: Path, device: str) -> list[Record]:
        records = []
        for item in items:
            wave = mix_waves(item.first.read(), item.second.read(), np.random.default_rng(int(digest(item.id), 16)))
            write_audio(path := payload / f"{item.id}.flac", wave, self.sample_rate)
            in_16_bits = wave_digest(read_audio(path, self.sample_rate))
            records.append(self.record(item.id, wave, path) | {"stored_digest": in_16_bits})
        return records
