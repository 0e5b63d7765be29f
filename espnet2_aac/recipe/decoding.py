"""Stage 10: n-best lists, by nucleus sampling or beam search."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from espnet2_aac.decode.scorers import NO_EMBEDDING_HEAD
from espnet2_aac.errors import AacError
from espnet2_aac.features.audio import Audio
from espnet2_aac.features.encoder_features import encode_clips
from espnet2_aac.features.shards import ShardedStep
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.ark import Matrix, read_matrix
from espnet2_aac.fileio.formats import Record
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.recipe.step import Sharded, Step
from espnet2_aac.store.nbest import nbest_record

if TYPE_CHECKING:
    from espnet2_aac.store.trained import TrainedModel

NBEST_FILE = "nbest.jsonl"


def format_for_decoding(experiment: Experiment, sets: Sequence[str]) -> Step:
    """Stage 3 at the model's own rate. Nothing is left to do if that is the config's."""
    rate = ModelSource(experiment).card.encoder.sample_rate
    return Sharded([experiment.workspace.audio(name, rate) for name in sets])


def decode(experiment: Experiment, sets: Sequence[str], device: str) -> Step:
    source = ModelSource(experiment)
    if experiment.inference.uses_embedder and source.card.embedder is None:
        raise AacError(NO_EMBEDDING_HEAD)

    @cache
    def load() -> "TrainedModel":
        (trained := source.load()).to(device)
        return trained

    return Sharded([Decoding(source, name, load, device) for name in sets])


class Decoding(ShardedStep[Audio]):
    name = "nbest"
    outputs = (NBEST_FILE,)
    stage = "10"

    def __init__(
        self, source: ModelSource, set_name: str, load: Callable[[], "TrainedModel"] | None = None, device: str = "cpu"
    ) -> None:
        self._source, self._set, self._load, self._device = source, set_name, load or source.load, device
        self._config, self._workspace = source.experiment.inference, source.experiment.workspace
        self.folder = source.experiment.decode_dir(set_name)

    def items(self) -> list[Audio]:
        clips = self._workspace.audio(self._set, self._source.card.encoder.sample_rate).clips
        return sorted(clips.values(), key=lambda clip: (-clip.samples, clip.id))

    def identify(self, items: Sequence[Audio]) -> object:
        config = self._config
        settings = config.method, config.search_conf, config.seed, config.batch_size
        return self._source.digest, settings, [(clip.id, clip.digest) for clip in items]

    def compute(self, items: Sequence[Audio], payload: Path) -> list[Record]:
        import torch

        from espnet2_aac.decode.search import search

        trained, records = self._load(), []
        for batch in itertools.batched(zip(items, self._features(items), strict=True), self._config.batch_size):
            for clip, matrix in batch:
                try:
                    trained.model.check_length(len(matrix))
                except AacError as error:
                    raise AacError(f"clip {clip.id} ({clip.path}): {error}") from error
            features = [torch.from_numpy(matrix).to(self._device) for _, matrix in batch]
            lists = search(
                [trained.model], trained.tokenizer.decode, [features], [c.digest for c, _ in batch], self._config
            )
            records += [nbest_record(clip.id, nbest) for (clip, _), nbest in zip(batch, lists, strict=True)]
        return records

    def merge(self, records: list[Record]) -> None:
        formats.save_lines("nbest", self.folder / NBEST_FILE, sorted(records, key=lambda record: record["id"]))

    def _features(self, items: Sequence[Audio]) -> Iterator[Matrix]:
        """From the lossless dump of this very encoder if there is one. Running the encoder gives the same."""
        if self._dumped is None:
            return encode_clips(self._load().encoder, items, self._device)
        return (read_matrix(self._dumped[clip.id]) for clip in items)

    @cached_property
    def _dumped(self) -> dict[str, str] | None:
        pretrained = self._workspace.pretrained
        if not pretrained.has_encoder or pretrained.encoder.digest != self._load().card.encoder.digest:
            return None
        dump = self._workspace.features(self._set, lossless=True)
        return dump.locations() if dump.fingerprint.is_current() and not dump.collect() else None
