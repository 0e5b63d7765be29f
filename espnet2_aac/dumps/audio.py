"""Stages 3 and 7: a set's audio as mono files at the encoder's sample rate.

Stage 7: each mix-up's audio, with one gain and offset, which follow from its id.
"""

import itertools
import logging
import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from espnet2_aac.audio.clips import Wave, read_audio, read_clip, wave_digest, write_audio
from espnet2_aac.cache.keys import digest
from espnet2_aac.cache.shards import Identified, ShardedResult, discarding_if_damaged
from espnet2_aac.data.datadir import Clip, format_table
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError, listing
from espnet2_aac.mixup.audio import mix_waves
from espnet2_aac.mixup.directory import MIXUPS_FILE, read_mixups

logger = logging.getLogger(__name__)


_CODEC_TOLERANCE = 1e-3  # of the peak
_MOST_REPORTED = 20


@dataclass(frozen=True)
class Audio:
    id: str
    path: Path
    samples: int
    digest: str  # of the samples, so that nothing later is redone for a file that was only moved or touched
    sample_rate: int
    shard_file: Path
    stage: int
    stored_digest: str | None  # of what the file gives back, if that is known

    @property
    def length(self) -> str:
        return f"{self.samples / self.sample_rate:.1f} s"

    def read(self) -> Wave:
        with discarding_if_damaged(self.shard_file, self.stage):
            wave = read_audio(self.path, self.sample_rate)
            if self.stored_digest not in (None, wave_digest(wave)):
                raise AacError(f"{self.path}: its samples have changed since it was dumped")
        return wave


class AudioDump[Item: Identified](ShardedResult[Item]):
    name = "audio"
    payload_suffix: str | None = ""
    fields = frozenset({"id", "path", "samples", "digest"})
    sample_rate: int

    @abstractmethod
    def stored_digest(self, record: Record) -> str | None: ...

    @cached_property
    def clips(self) -> dict[str, Audio]:
        """The usable clips of the finished dump, sorted by id."""
        records = self.require()
        return {key: self.audio(records[key]) for key in sorted(self.items) if "problem" not in records[key]}

    def audio(self, record: Record) -> Audio:
        return Audio(
            record["id"],
            self._absolute_pool / record["path"],
            record["samples"],
            record["digest"],
            self.sample_rate,
            self._shard_files[record["shard"]],
            self.stage,
            self.stored_digest(record),
        )

    def tables(self) -> dict[str, str]:
        columns = {"utt2num_samples": "samples", "utt2digest": "digest", "wav.scp": "path"}
        return {
            name: format_table(((key, getattr(clip, column)) for key, clip in self.clips.items()), self.folder / name)
            for name, column in columns.items()
        }

    def record(self, key: str, wave: Wave, path: Path) -> Record:
        stored = path.relative_to(self.pool) if path.is_relative_to(self.pool) else path
        return {"id": key, "path": str(stored), "samples": len(wave), "digest": wave_digest(wave)}

    @cached_property
    def _absolute_pool(self) -> Path:
        return self.pool.absolute()

    @cached_property
    def _shard_files(self) -> dict[str, Path]:
        return {name: self.shard_file(name) for name in self.shards}


class FormattedAudio(AudioDump[Clip]):
    """Every file is read and checked. One that needs no conversion is not copied.

    Up to `max_bad_share` of the clips may be unusable. Their records hold the `problem`.
    """

    stage = 3
    content, table = "audio", "wav.scp"  # for messages

    def __init__(self, clips: Callable[[], list[Clip]], folder: Path, sample_rate: int, max_bad_share: float) -> None:
        super().__init__(folder)
        self._clips, self.sample_rate, self.max_bad_share = clips, sample_rate, max_bad_share

    def list_items(self) -> list[Clip]:
        if cause := (clips := self._clips())[0].no_audio:
            raise AacError(f"{cause}. To train on its features, give --feats_type extracted")
        return clips

    def identify(self, items: Sequence[Clip]) -> object:
        return [(c.id, str(c.path), c.span, *self._stamps[c.id], *_place_in_file(c)) for c in items]

    def stored_digest(self, record: Record) -> str:
        return record["digest"]

    @property
    def problems(self) -> dict[str, str]:
        return {key: record["problem"] for key, record in sorted(self.records.items()) if "problem" in record}

    @property
    def remarks(self) -> list[str]:
        return [remark for _, record in sorted(self.records.items()) for remark in record.get("remarks", ())]

    def require(self) -> dict[str, Record]:
        records = super().require()
        require_few_bad(self.folder.name, list(self.problems.values()), len(self.items), self.max_bad_share)
        return records

    def is_current(self) -> bool:
        return not self._is_too_bad and super().is_current()

    def begin(self) -> list[list[str]]:
        """Clips that stop the recipe are tried again, since the cause may have been elsewhere than in their files."""
        missing = [str(clip.path) for clip in self.missing if self._stamps[clip.id][0] is None]
        if len(missing) > self.max_bad_share * len(self.items):
            raise AacError(f"data/{self.folder.name}/{self.table}: no such {self.content} file: {listing(missing)}")
        again = [self.items[key] for key in self.problems if self._is_too_bad]
        for name in {self.records[clip.id]["shard"] for clip in again}:
            self.save_shard(name, [record for record in self.shards[name] if "problem" not in record])
        return [[clip.id for clip in group] for group in itertools.batched([*self.missing, *again], self.shard_size)]

    def compute(self, items: Sequence[Clip], payload: Path, device: str) -> list[Record]:
        payload.mkdir(parents=True, exist_ok=True)
        records = []
        for number, clip in enumerate(items):
            try:
                reading = read_clip(clip, self.sample_rate)
            except AacError as error:
                records.append({"id": clip.id, "path": "", "samples": 0, "digest": "", "problem": str(error)})
                continue
            wave, path = reading.wave, clip.path
            if not reading.is_plain and (earlier := self._earlier_copy(clip, wave)):
                wave, path = earlier
            elif not reading.is_plain:
                write_audio(path := payload / f"{number}.wav", wave, self.sample_rate)
            for remark in reading.remarks:
                logger.warning("%s", remark)
            records.append(self.record(clip.id, wave, path) | ({"remarks": reading.remarks} if reading.remarks else {}))
        return records

    def _earlier_copy(self, clip: Clip, wave: Wave) -> tuple[Wave, Path] | None:
        """Return the samples and the file of an earlier copy of this clip in the dump, if it has the same sound.

        Two versions of a lossy codec differ in the last bits, and that must not make a trained model stale.
        """
        tolerance = 0 if clip.path.suffix.lower() in (".wav", ".flac") else _CODEC_TOLERANCE * np.abs(wave).max()
        for record in self._copies.get(clip.id, ()):
            with suppress(AacError):
                old = read_audio(path := self.pool / record["path"], self.sample_rate)
                if (
                    len(old) == len(wave)
                    and np.abs(old - wave).max() <= tolerance
                    and wave_digest(old) == record["digest"]
                ):
                    return old, path
        return None

    @cached_property
    def _copies(self) -> dict[str, list[Record]]:
        """The records, by id, whose audio was written into the dump, under any key."""
        copies = defaultdict(list)
        for record in itertools.chain(*self.shards.values()):
            if record["path"] and not os.path.isabs(record["path"]):
                copies[record["id"]].append(record)
        return copies

    @property
    def _is_too_bad(self) -> bool:
        return len(self.problems) > self.max_bad_share * len(self.items)

    @cached_property
    def _stamps(self) -> dict[str, tuple[int | None, int | None]]:
        """Each file's size and time."""
        stamps: dict[str, tuple[int | None, int | None]] = dict.fromkeys(self.items, (None, None))
        for key, clip in self.items.items():
            with suppress(FileNotFoundError, NotADirectoryError):
                stamps[key] = (stat := os.stat(clip.path)).st_size, stat.st_mtime_ns
        return stamps


def require_few_bad(name: str, problems: Sequence[str], clips: int, max_share: float) -> None:
    if len(problems) > max_share * clips:
        limit = f", more than the share of {max_share:g} that --max_bad_share allows" if max_share else ""
        more = [f"and {len(problems) - _MOST_REPORTED:,} more"] if len(problems) > _MOST_REPORTED else []
        first = f"{len(problems):,} of the {clips:,} clips of {name} cannot be used{limit}:"
        raise AacError("\n".join([first, *problems[:_MOST_REPORTED], *more]))


def _place_in_file(clip: Clip) -> tuple[int | None, ...]:
    return () if clip.channel is None and clip.offset is None else (clip.channel, clip.offset)


@dataclass(frozen=True)
class Mixture:
    id: str
    first: Audio
    second: Audio


class MixedAudio(AudioDump[Mixture]):
    stage = 7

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
