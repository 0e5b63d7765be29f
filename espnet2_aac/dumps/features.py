"""Stores what the frozen networks compute for training: encoder features (stage 4) and caption embeddings (stage 5).

Stage 7 does both for mix-ups. With `encoder: streams`, each encoder has a dump of its own, and a clip's features are
joined as they are read.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from espnet2_aac.audio.clips import read_clip
from espnet2_aac.audio.downmix import Wave
from espnet2_aac.cache.keys import file_digest
from espnet2_aac.cache.shards import ShardedResult, discarding_if_damaged
from espnet2_aac.data.ark import Matrix, append_matrix, read_matrix
from espnet2_aac.data.atomic import atomic_open
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.data.datadir import Clip, format_table
from espnet2_aac.data.formats import Record
from espnet2_aac.dumps.audio import Audio, AudioDump
from espnet2_aac.errors import AacError
from espnet2_aac.text_models import Embedder

LOSSLESS_BITS = 32


@dataclass(frozen=True)
class Features:
    """The place of one clip's dumped features in a Kaldi ark file."""

    location: str  # `path:offset`
    checksum: int | None  # None if it is not known
    shard_file: Path
    stage: int

    def read(self) -> Matrix:
        """Read the matrix. If it is damaged, raise, and have the next run dump its shard again."""
        with discarding_if_damaged(self.shard_file, self.stage):
            return read_matrix(self.location, self.checksum)


def encode_clips(
    encoder: Any, clips: Sequence[Audio], device: str, precision: str, originals: Sequence[Clip] = ()
) -> Iterator[Matrix]:
    """Run the encoder on dumped clips, and yield each one's features as a matrix of (tokens, size).

    A stream whose sample rate is not that of `clips` reads the `originals` instead.
    """
    from espnet2_aac.encoders.streams import encode_sounds
    from espnet2_aac.model.precision import Arithmetic

    def waves_at(rate: int) -> Iterator[Wave]:
        """Yield the clips' waveforms at this sample rate."""
        by_id = {clip.id: clip for clip in originals}
        return (clip.read() if clip.sample_rate == rate else read_clip(by_id[clip.id], rate).wave for clip in clips)

    encoded = encode_sounds(encoder, waves_at, device, Arithmetic(precision, device))
    for clip, features in zip(clips, encoded, strict=True):
        if not np.isfinite(matrix := features.float().cpu().numpy()).all():
            raise AacError(f"{clip.path}: the encoder's output for clip {clip.id} is NaN or infinite")
        yield matrix


def longest_first(audio: AudioDump[Any]) -> list[Audio]:
    """List a dump's clips by falling length, so that a batch holds clips of like length."""
    return sorted(audio.clips.values(), key=lambda clip: (-clip.samples, clip.id))


class FeatureDump(ShardedResult[Audio]):
    """One encoder's features for the clips of an audio dump, in Kaldi ark files.

    Args:
        audio: the dump of the clips.
        root: holds a folder for each set. It is named after the encoder and `precision`, so no key covers those.
        bits: how many bits store a value.
        precision: the arithmetic that the encoder runs in.
        load_encoder: returns the encoder on a given device.
        left_out: the ids of clips that are not to be encoded.
    """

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
        super().__init__(root / audio.folder.name, root / audio.pool.name)
        self._audio, self._bits, self._load_encoder, self._left_out = audio, bits, load_encoder, left_out
        self._precision, self.stage = precision, max(4, audio.stage)

    @cached_property
    def features(self) -> dict[str, Features]:
        """Where each clip's features are, by id. Raises unless the dump is finished."""
        records, pool, files = self.require(), self.pool.absolute(), self.shard_files
        return {
            key: Features(f"{pool}/{record['location']}", record.get("checksum"), files[record["shard"]], self.stage)
            for key, record in records.items()
        }

    def list_items(self) -> list[Audio]:
        """List the set's clips, the longest first."""
        return longest_first(self._audio)

    def is_wanted(self, item: Audio) -> bool:
        """Tell whether a clip needs features, which one that is left out of training does not."""
        return item.id not in self._left_out

    def identify(self, items: Sequence[Audio]) -> object:
        """Identify clips by their samples and by the dump's number of bits."""
        return self.identities(items)[0]

    def identities(self, items: Sequence[Audio]) -> list[object]:
        """List the identity with the wanted number of bits, and then the lossless one, which serves as well."""
        clips = [(clip.id, clip.digest) for clip in items]
        return [(bits, clips) for bits in dict.fromkeys((self._bits, LOSSLESS_BITS))]

    def compute(self, items: Sequence[Audio], payload: Path, device: str) -> list[Record]:
        """Encode clips into one ark file, and return each matrix's place in it."""
        records, matrices = [], encode_clips(self._load_encoder(device), items, device, self._precision)
        with atomic_open(payload) as ark:
            for clip, matrix in zip(items, matrices, strict=True):
                offset, checksum = append_matrix(ark, clip.id, matrix, self._bits)
                location = f"shards/{payload.name}:{offset}"
                records.append({"id": clip.id, "location": location, "frames": len(matrix), "checksum": checksum})
        return records

    def tables(self) -> dict[str, str]:
        """Return Kaldi's `feats.scp` and `utt2num_frames`."""
        frames = ((key, record["frames"]) for key, record in self.records.items())
        locations = ((key, features.location) for key, features in self.features.items())
        return {"utt2num_frames": format_table(frames, self.folder), "feats.scp": format_table(locations, self.folder)}


@dataclass(frozen=True)
class JoinedFeatures:
    """One clip's features in the dumps of several encoders, with each encoder's number of frequency bands."""

    streams: Sequence[Features]
    bands: Sequence[int]

    def read(self) -> Matrix:
        """Read each encoder's matrix, and join them side by side on the first one's time steps."""
        import torch

        from espnet2_aac.encoders.streams import join_streams

        return join_streams([torch.from_numpy(stream.read()) for stream in self.streams], self.bands).numpy()


@dataclass(frozen=True)
class JoinedDumps:
    """The feature dumps of several encoders for one set, which are read like a single `FeatureDump`."""

    dumps: Sequence[FeatureDump]
    bands: Sequence[int]

    @property
    def missing(self) -> list[Audio]:
        """The clips that some encoder has yet to dump."""
        return [clip for dump in self.dumps for clip in dump.missing]

    @cached_property
    def features(self) -> dict[str, JoinedFeatures]:
        """The features of the clips that every dump has, by id. One dump may still hold clips that are now left out."""
        streams = [dump.features for dump in self.dumps]
        shared = [key for key in streams[0] if all(key in stream for stream in streams)]
        return {key: JoinedFeatures([stream[key] for stream in streams], self.bands) for key in shared}


class _Caption(NamedTuple):
    """A caption as an item of a sharded result."""

    id: str  # the normalised text


class Embeddings(ShardedResult[_Caption]):
    """The embedding of each distinct caption, as the target of the InfoNCE loss.

    A shard's payload is a NumPy matrix, with a row for each caption. `folder` is named after the embedder, so a
    record's key covers only its text.
    """

    name, stage, payload_suffix = "embeddings", 5, ".npy"
    fields = frozenset({"id", "row", "checksum"})
    shard_size = 2048

    def __init__(self, folder: Path, captions: Iterable[str], load_embedder: Callable[[str], Embedder]) -> None:
        super().__init__(folder)
        self._captions, self._load_embedder = captions, cache(load_embedder)

    def list_items(self) -> list[_Caption]:
        """List the distinct normalised captions."""
        return list(map(_Caption, sorted(set(map(normalize_caption, self._captions)))))

    def identify(self, items: Sequence[_Caption]) -> object:
        """Identify captions by their text alone."""
        return [caption.id for caption in items]

    def compute(self, items: Sequence[_Caption], payload: Path, device: str) -> list[Record]:
        """Embed captions into one matrix file, and return each caption's row in it."""
        vectors = np.asarray(self._load_embedder(device)([caption.id for caption in items]), dtype=np.float32)
        if vectors.ndim != 2 or len(vectors) != len(items) or not np.isfinite(vectors).all():
            raise AacError(f"the embedder must give one finite vector a caption, not {vectors.shape}")
        with atomic_open(payload) as stream:
            np.save(stream, vectors)
        checksum = file_digest(payload)
        return [{"id": caption.id, "row": row, "checksum": checksum} for row, caption in enumerate(items)]

    def _not_made_yet(self) -> AacError:
        """Return the error that names a caption without an embedding, and the stage to run."""
        problem = f"{len(self.missing)} captions are not embedded, such as {self.missing[0].id!r}"
        return AacError(f"{self.folder}: {problem}. Run stage 5 (7 for mix-ups) first")

    def vectors(self) -> dict[str, np.ndarray]:
        """Return the embeddings by normalised caption. They stay on disk until they are used."""
        records, matrices = self.require(), {}
        for name, checksum in {record["shard"]: record["checksum"] for record in records.values()}.items():
            with discarding_if_damaged(self.shard_file(name), self.stage):
                if file_digest(self.payload(name)) != checksum:
                    raise AacError(f"{self.payload(name)}: damaged")
            matrices[name] = np.asarray(np.load(self.payload(name), mmap_mode="r"))
        return {text: matrices[record["shard"]][record["row"]] for text, record in records.items()}
