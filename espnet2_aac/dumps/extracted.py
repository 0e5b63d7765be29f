"""Stage 3 for `feats_type: extracted`: the matrices of a `feats.scp` are checked, and then read where they lie."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from espnet2_aac.audio.clips import wave_digest
from espnet2_aac.cache.keys import digest
from espnet2_aac.cache.shards import discarding_if_damaged
from espnet2_aac.config.model import NO_AUDIO
from espnet2_aac.data.ark import Matrix, read_features
from espnet2_aac.data.datadir import FEATS_FILE, Clip, format_table, read_feature_entries
from espnet2_aac.data.formats import Record
from espnet2_aac.dumps.audio import Audio, FormattedAudio
from espnet2_aac.errors import AacError, listing


@dataclass(frozen=True)
class ExtractedClip(Audio):
    """Its `samples` are the rows of its matrix."""

    offset: int | None = None

    @property
    def length(self) -> str:
        return f"{self.samples} rows"

    def read(self) -> Matrix:
        with discarding_if_damaged(self.shard_file, self.stage):
            if wave_digest(matrix := read_features(self.path, self.offset)) != self.stored_digest:
                raise AacError(f"{self.path}: the features of {self.id} have changed since they were checked")
        return matrix


class ExtractedFeatures(FormattedAudio):
    """They take the audio's place, so that all later stages are stale when their values change, and only then."""

    fields = FormattedAudio.fields | {"columns"}
    payload_suffix = None
    content, table = "features", FEATS_FILE

    def __init__(self, clips: Callable[[], list[Clip]], data_dir: Path, folder: Path, max_bad_share: float) -> None:
        super().__init__(clips, folder, NO_AUDIO, max_bad_share)
        self._data_dir = data_dir

    def list_items(self) -> list[Clip]:
        entries, ids = read_feature_entries(self._data_dir), [clip.id for clip in self._clips()]
        if unshared := sorted(entries.keys() ^ set(ids)):
            raise AacError(f"{self._data_dir}: only one of wav.scp and {FEATS_FILE} has {listing(unshared)}")
        return [entries[key] for key in ids]

    def compute(self, items: Sequence[Clip], payload: Path, device: str) -> list[Record]:
        return [self._checked(clip) for clip in items]

    def audio(self, record: Record) -> Audio:
        clip = ExtractedClip(**vars(super().audio(record)), offset=self.items[record["id"]].offset)
        return replace(clip, digest=digest(record["digest"], record["columns"]))

    def tables(self) -> dict[str, str]:
        return {"utt2num_frames": format_table(((key, c.samples) for key, c in self.clips.items()), self.folder)}

    def require(self) -> dict[str, Record]:
        records = super().require()
        columns = {key: record["columns"] for key, record in sorted(records.items()) if "problem" not in record}
        [(usual, _)] = Counter(columns.values()).most_common(1)
        if others := [key for key in columns if columns[key] != usual]:
            raise AacError(
                f"{self._data_dir / FEATS_FILE}: most matrices have {usual} columns, but not those of "
                f"{listing(others, 3)}; the first has {columns[others[0]]}. A row is a step in time"
            )
        return records

    def _checked(self, clip: Clip) -> Record:
        try:
            if not np.isfinite(matrix := read_features(clip.path, clip.offset)).all():
                raise AacError("its matrix holds NaN or infinite values")
        except AacError as error:
            problem = f"{self._data_dir / FEATS_FILE}, {clip.id!r}: {error}"
            return {"id": clip.id, "path": "", "samples": 0, "digest": "", "columns": 0, "problem": problem}
        return self.record(clip.id, matrix, clip.path) | {"columns": matrix.shape[1]}


def feature_size(data_dir: Path) -> int:
    """The columns of the first matrix that can be read. Stage 3 holds the others to it."""
    problems = []
    for clip in read_feature_entries(data_dir).values():
        try:
            return read_features(clip.path, clip.offset).shape[1]
        except AacError as error:
            problems.append(f"{data_dir / FEATS_FILE}: none of its matrices can be read, such as {clip.id!r}: {error}")
    raise AacError(problems[0])
