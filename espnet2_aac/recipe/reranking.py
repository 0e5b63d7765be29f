"""Stage 11: from n-best lists to one caption a clip.

Each scorer's values for a set's n-best lists, stored so that other weights cost nothing.
"""

import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

from espnet2_aac.audio.clips import Wave, read_clip
from espnet2_aac.cache.entries import cached_record
from espnet2_aac.cache.keys import component_key, digest, signature
from espnet2_aac.cache.results import WholeResult
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.config.inference import PAPER_WEIGHTS
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import write_text
from espnet2_aac.data.captions import format_candidates
from espnet2_aac.data.datadir import Clip
from espnet2_aac.data.formats import Record
from espnet2_aac.decode import SCORERS
from espnet2_aac.decode.hypothesis import Hypothesis, NBest, nbest_record
from espnet2_aac.decode.rerank import Candidates, with_scores
from espnet2_aac.errors import AacError
from espnet2_aac.inference.pipeline import Pipeline
from espnet2_aac.inference.rerankers import reranking_embedder
from espnet2_aac.metrics.cider import Tuning, candidate_scores, tune_weights
from espnet2_aac.progress import progress
from espnet2_aac.recipe.decoding import Decoding
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.text_models import EMBEDDERS

logger = logging.getLogger(__name__)


_CLIPS_AT_ONCE = 64


CAPTIONS_FILE, RANKED_FILE, RERANK_FILE = "captions.csv", "ranked.jsonl", "rerank.json"


def scorer_identity(pipeline: Pipeline, name: str) -> object:
    """Return all that a scorer's values depend on, beside the n-best lists. No model is loaded."""
    if name != "encoder":
        conf = pipeline.config.scorers_conf.get(name, {})
        return (signature(conf), None) if name in SCORERS.built_in else component_key(SCORERS, name, conf)
    embedders = []
    for card in pipeline.cards:
        embedders.append(signature(pipeline.config.embedder or asdict(card)["embedder"]))
        used = card.embedder and reranking_embedder(card.embedder, pipeline.config.embedder)
        if used and used.name.lower() not in EMBEDDERS.built_in:
            embedders.append(component_key(EMBEDDERS, used.name, used.conf))
    return embedders if len(embedders) > 1 else embedders[0]


def _stored_scores(pipeline: Pipeline, name: str, clips: Sequence[Candidates], decoding: Decoding) -> list[list[float]]:
    """Return one scorer's values for a set's lists. They are cached, so that other weights cost nothing."""

    def compute() -> Record:
        parts = progress(list(itertools.batched(clips, _CLIPS_AT_ONCE)), name)
        return {"scorer": name, "values": [row for part in parts for row in pipeline.score(name, part)]}

    path, key = (
        Path(decoding.folder.name, "scorers", f"{digest(name)}.json"),
        digest(decoding.digest, scorer_identity(pipeline, name)),
    )
    other_tags = [folder / path for folder in sorted(decoding.folder.parents[1].iterdir())]
    return cached_record("candidate_scores", decoding.folder.parent / path, key, compute, other_tags)["values"]


@dataclass(frozen=True)
class Reranker:
    """An experiment's stored lists, through the second half of the pipeline. Its sets share the loaded models."""

    experiment: Experiment

    @cached_property
    def source(self) -> ModelSource:
        return ModelSource(self.experiment)

    def clips(self, name: str) -> list[Clip]:
        return self.experiment.workspace.clips(name)

    def decoding(self, name: str) -> Decoding:
        return self._decodings.setdefault(name, Decoding(self.source, name))

    def scored(self, name: str, device: str) -> list[list[Hypothesis]]:
        """The set's lists, in the order of `clips`, with every score that the settings use."""
        decoding, pipeline = self.decoding(name), self.source.pipeline(device)
        lists = decoding.lists()
        clips = [
            Candidates(lists[c.id].hypotheses, lists[c.id].audio_embedding, partial(_samples, c))
            for c in self.clips(name)
        ]
        scores = {
            scorer: _stored_scores(pipeline, scorer, clips, decoding) for scorer in self.experiment.inference.scorers
        }
        return with_scores([clip.hypotheses for clip in clips], scores)

    def ranked(self, name: str, weights: dict[str, float], device: str) -> list[list[Hypothesis]]:
        return self.source.pipeline(device).rank(self.scored(name, device), weights)

    def tune(self, start: dict[str, float], device: str) -> Tuning:
        name = self.experiment.valid_set
        lists = self.scored(name, device)
        scores = candidate_scores(lists, [clip.captions for clip in self.clips(name)])
        return tune_weights(lists, scores, start, self.source.pipeline(device).is_fluent)

    def settings(self) -> object:
        """All that ranking depends on, beside the lists."""
        config, pipeline = self.experiment.inference, self.source.pipeline("cpu")
        if config.method == "beam":
            return None
        return (
            config.rerank_conf,
            config.uses_embedder and scorer_identity(pipeline, "encoder"),
            config.fluency and signature(config.fluency_detector),
            config.tune_rerank and self.tuning_inputs(),
            *(scorer_identity(pipeline, name) for name in config.scorers if name not in PAPER_WEIGHTS),
        )

    def tuning_inputs(self) -> object:
        """What tuned weights depend on. Raises if the validation set is a test set, by name or by its audio."""
        valid_set = self.experiment.valid_set

        def audio(name: str) -> set[str]:
            return {clip.digest for clip in self.decoding(name).audio.clips.values()}

        valid = audio(valid_set)
        shared = any(2 * len(valid & audio(name)) > len(valid) for name in self.experiment.test_sets)
        if shared or re.search(r"(^|[\W_])(test|eval|evaluation)$", valid_set.lower()):
            raise AacError(
                f"reranking weights are not tuned on {valid_set}, since it is a test set: its scores "
                "would no longer be honest. Give a --valid_set of other clips"
            )
        return self.decoding(valid_set).digest, [clip.captions for clip in self.clips(valid_set)]

    @cached_property
    def _decodings(self) -> dict[str, Decoding]:
        return {}


@dataclass(frozen=True)
class Reranking(WholeResult):
    name, stage = "captions", 11
    reranker: Reranker
    set_name: str

    @property
    def folder(self) -> Path:
        return self.reranker.experiment.decode_dir(self.set_name)

    @cached_property
    def stamp(self) -> Stamp:
        settings, names = self.reranker.settings(), [clip.name for clip in self.reranker.clips(self.set_name)]
        value = digest(self.reranker.decoding(self.set_name).digest, settings, names)
        return Stamp(self.folder, self.name, value, (CAPTIONS_FILE, RANKED_FILE, RERANK_FILE))

    def write(self, device: str) -> None:
        config, clips = self.reranker.experiment.inference, self.reranker.clips(self.set_name)
        tunes = config.method == "sample" and config.tune_rerank
        tuning = self.reranker.tune(config.rerank_conf, device) if tunes else None
        weights = tuning.weights if tuning else config.rerank_conf
        ranked = list(zip(clips, self.reranker.ranked(self.set_name, weights, device), strict=True))
        if unfluent := [clip.name for clip, nbest in ranked if nbest[0].fluent is False]:
            logger.warning(
                "%d clips have no fluent candidate and keep their best, such as %r", len(unfluent), unfluent[0]
            )
        records = (nbest_record(clip.id, NBest(tuple(nbest), None)) for clip, nbest in ranked)
        formats.save_lines("ranked", self.folder / RANKED_FILE, records)
        formats.save("ranked", self.folder / RERANK_FILE, {"weights": weights, "tuning": tuning and asdict(tuning)})
        write_text(self.folder / CAPTIONS_FILE, format_candidates((clip.name, nbest[0].text) for clip, nbest in ranked))


def _samples(clip: Clip, sample_rate: int) -> Wave:
    return read_clip(clip, sample_rate).wave
