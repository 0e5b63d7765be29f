"""Stages 3 and 7: a set's audio as mono files at the encoder's sample rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from espnet2_aac.errors import AacError, listing
from espnet2_aac.features.shards import BadClips, ShardedStep
from espnet2_aac.fileio.audio import Wave, is_plain, read_audio, wave_digest, write_audio
from espnet2_aac.fileio.datadir import Clip, read_data_dir, read_mapping, write_table
from espnet2_aac.fileio.fingerprint import digest
from espnet2_aac.fileio.formats import Record
from espnet2_aac.mixup.audio import mix_waves
from espnet2_aac.mixup.mixups import MIXUPS_FILE, read_mixups


@dataclass(frozen=True)
class Audio:
    id: str
    path: Path
    samples: int
    digest: str  # of the samples, so that nothing later is redone for a file that was only moved or touched


class AudioDump[Item](ShardedStep[Item]):
    name = "audio"
    outputs = ("wav.scp", "utt2num_samples", "utt2digest")
    payload_suffix = ""

    def __init__(self, data_dir: Path, folder: Path, sample_rate: int) -> None:
        self.data_dir, self.folder, self.sample_rate = data_dir, folder, sample_rate

    @cached_property
    def clips(self) -> dict[str, Audio]:
        """The finished dump, by id."""
        self.require()
        paths, samples, digests = (read_mapping(self.folder / name) for name in self.outputs)
        return {key: Audio(key, Path(path), int(samples[key]), digests[key]) for key, path in paths.items()}

    def merge(self, records: list[Record]) -> None:
        write_table(self.folder / "utt2num_samples", ((r["id"], r["samples"]) for r in records))
        write_table(self.folder / "utt2digest", ((r["id"], r["digest"]) for r in records))
        write_table(self.folder / "wav.scp", ((r["id"], self.folder.absolute() / r["path"]) for r in records))

    def _record(self, key: str, wave: Wave, path: Path) -> Record:
        inside = path.is_relative_to(self.folder)
        stored = path.relative_to(self.folder) if inside else path
        return {"id": key, "path": str(stored), "samples": len(wave), "digest": wave_digest(wave)}


class FormattedAudio(AudioDump[Clip]):
    """Every file is read and checked. One that needs no conversion is not copied."""

    stage = "3"

    def items(self) -> list[Clip]:
        clips = read_data_dir(self.data_dir)
        if missing := [str(clip.path) for clip in clips if not clip.path.is_file()]:
            raise AacError(f"{self.data_dir / 'wav.scp'}: no such audio file: {listing(missing)}")
        return clips

    def identify(self, items: Sequence[Clip]) -> object:
        return [(c.id, c.path, c.span, (stat := c.path.stat()).st_size, stat.st_mtime_ns) for c in items]

    def compute(self, items: Sequence[Clip], payload: Path) -> list[Record]:
        payload.mkdir(parents=True, exist_ok=True)
        records, problems = [], []
        for number, clip in enumerate(items):
            try:
                wave, path = read_audio(clip.path, self.sample_rate, clip.span), clip.path
            except AacError as error:
                problems.append(str(error))
                continue
            if clip.span or not is_plain(path, self.sample_rate):
                write_audio(path := payload / f"{number}.wav", wave, self.sample_rate)
            records.append(self._record(clip.id, wave, path))
        if problems:
            raise BadClips("\n".join(problems))
        return records


type Mixture = tuple[str, Audio, Audio]


def read_mixtures(data_dir: Path, sources: dict[str, Audio]) -> list[Mixture]:
    pairs = {mixup.id: mixup.clips for mixup in read_mixups(data_dir / MIXUPS_FILE)}
    if unknown := sorted({clip for pair in pairs.values() for clip in pair} - sources.keys()):
        raise AacError(f"{data_dir}: mixes clips that the training set lacks ({listing(unknown, 3)}). Run stage 6")
    return [(key, sources[first], sources[second]) for key, (first, second) in pairs.items()]


class MixedAudio(AudioDump[Mixture]):
    """Each mix-up with one gain and offset, which follow from its id."""

    stage = "7"
    keeps_other_shards = True

    def __init__(self, data_dir: Path, folder: Path, source: AudioDump[Clip]) -> None:
        super().__init__(data_dir, folder, source.sample_rate)
        self._source = source

    def items(self) -> list[Mixture]:
        return read_mixtures(self.data_dir, self._source.clips)

    def identify(self, items: Sequence[Mixture]) -> object:
        return [(key, first.digest, second.digest) for key, first, second in items]

    def compute(self, items: Sequence[Mixture], payload: Path) -> list[Record]:
        records = []
        for key, *sources in items:
            first, second = (read_audio(source.path, self.sample_rate) for source in sources)
            wave = mix_waves(first, second, np.random.default_rng(int(digest(key), 16)))
            write_audio(path := payload / f"{key}.flac", wave, self.sample_rate)
            records.append(self._record(key, wave, path))
        return records
