"""Stage 11: from n-best lists to one caption a clip."""

import logging
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

from espnet2_aac.decode.hypothesis import Hypothesis, NBest
from espnet2_aac.decode.rerank import with_scores
from espnet2_aac.decode.scorers import Candidates
from espnet2_aac.errors import AacError
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.atomic import write_text
from espnet2_aac.fileio.audio import Wave, read_clip
from espnet2_aac.fileio.captions import format_candidates
from espnet2_aac.fileio.datadir import Clip, read_data_dir
from espnet2_aac.fileio.fingerprint import Fingerprint, digest, signature
from espnet2_aac.pipeline import Pipeline
from espnet2_aac.recipe.decoding import NBEST_FILE, Decoding
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.recipe.score_store import scorer_identity, stored_scores
from espnet2_aac.recipe.step import Fingerprinted
from espnet2_aac.settings.inference import PAPER_WEIGHTS
from espnet2_aac.store.nbest import nbest_record, read_nbest

if TYPE_CHECKING:
    from espnet2_aac.scoring.tuning import Tuning

logger = logging.getLogger(__name__)

CAPTIONS_FILE, RANKED_FILE, WEIGHTS_FILE = "captions.csv", "ranked.jsonl", "rerank.json"


@dataclass(frozen=True)
class Reranking(Fingerprinted):
    experiment: Experiment
    sets: Sequence[str]
    device: str = "cpu"
    _scored: dict[str, list[list[Hypothesis]]] = field(default_factory=dict, init=False)

    def fingerprints(self) -> dict[str, Fingerprint]:
        config, settings = self.experiment.inference, None
        if config.method == "sample":
            embedder = config.uses_embedder and scorer_identity(self.pipeline, "encoder")
            tuned_on = config.tune_rerank and self.tuning_inputs()
            others = [scorer_identity(self.pipeline, name) for name in config.scorers if name not in PAPER_WEIGHTS]
            settings = (
                config.rerank_conf,
                embedder,
                config.fluency and signature(config.fluency_detector),
                tuned_on,
                *others,
            )
        return {
            name: Fingerprint(
                self.experiment.decode_dir(name),
                "captions",
                digest(self.nbest_digest(name), settings, [clip.name for clip in self.clips(name)]),
                (CAPTIONS_FILE, RANKED_FILE, WEIGHTS_FILE),
            )
            for name in self.sets
        }

    def require(self) -> None:
        for fingerprint in self.fingerprints().values():
            if not fingerprint.is_current():
                raise AacError(f"{fingerprint.folder}: no captions for these settings. Run stage 11 first")

    def make(self, part: str) -> None:
        config, folder, clips = self.experiment.inference, self.experiment.decode_dir(part), self.clips(part)
        tuning = self._tuning if config.method == "sample" and config.tune_rerank else None
        weights = tuning.weights if tuning else config.rerank_conf
        ranked = self.pipeline.rank(self.scored(part), weights)
        if unfluent := [clip.name for clip, nbest in zip(clips, ranked, strict=True) if nbest[0].fluent is False]:
            logger.warning(
                "%d clips have no fluent candidate and keep their best, such as %r", len(unfluent), unfluent[0]
            )
        records = (nbest_record(clip.id, NBest(tuple(nbest), None)) for clip, nbest in zip(clips, ranked, strict=True))
        formats.save_lines("ranked", folder / RANKED_FILE, records)
        formats.save("ranked", folder / WEIGHTS_FILE, {"weights": weights, "tuning": tuning and asdict(tuning)})
        rows = ((clip.name, nbest[0].text) for clip, nbest in zip(clips, ranked, strict=True))
        write_text(folder / CAPTIONS_FILE, format_candidates(rows))

    @cached_property
    def source(self) -> ModelSource:
        return ModelSource(self.experiment)

    def clips(self, name: str) -> list[Clip]:
        return read_data_dir(self.experiment.workspace.data(name))

    def nbest_digest(self, name: str) -> str:
        (decoding := Decoding(self.source, name)).require()
        return digest(list(decoding.shards))

    def scored(self, name: str) -> list[list[Hypothesis]]:
        """The set's stored lists, in the order of `clips`, with every score that the settings use."""
        if name not in self._scored:
            stored = read_nbest(self.experiment.decode_dir(name) / NBEST_FILE)
            lists = [stored[clip.id] for clip in self.clips(name)]
            clips = [
                Candidates(nbest.hypotheses, nbest.audio_embedding, partial(_samples, clip))
                for nbest, clip in zip(lists, self.clips(name), strict=True)
            ]
            folder, key = self.experiment.decode_dir(name) / "scorers", self.nbest_digest(name)
            scores = {s: stored_scores(self.pipeline, s, clips, folder, key) for s in self.experiment.inference.scorers}
            self._scored[name] = with_scores([nbest.hypotheses for nbest in lists], scores)
        return self._scored[name]

    @cached_property
    def pipeline(self) -> Pipeline:
        return self.source.pipeline(self.device)

    def tuning_inputs(self) -> object:
        """What tuned weights depend on. Raises if the validation set is a test set, by name or by its audio."""
        experiment, rate = self.experiment, self.source.card.encoder.sample_rate

        def audio(name: str) -> set[str]:
            return {clip.digest for clip in experiment.workspace.audio(name, rate).clips.values()}

        valid = audio(experiment.valid_set)
        shared = any(2 * len(valid & audio(name)) > len(valid) for name in experiment.test_sets)
        if shared or re.search(r"(^|[\W_])(test|eval|evaluation)$", experiment.valid_set.lower()):
            raise AacError(
                f"reranking weights are not tuned on {experiment.valid_set}, since it is a test set: its scores "
                "would no longer be honest. Give a --valid_set of other clips"
            )
        return self.nbest_digest(experiment.valid_set), [clip.captions for clip in self.clips(experiment.valid_set)]

    def tune(self, start: dict[str, float]) -> "Tuning":
        from espnet2_aac.scoring.tuning import tune_weights

        return tune_weights(*self._validation, start, self.pipeline.is_fluent)

    @cached_property
    def _tuning(self) -> "Tuning":
        return self.tune(self.experiment.inference.rerank_conf)

    @cached_property
    def _validation(self) -> tuple[list[list[Hypothesis]], list[dict[str, float]]]:
        from espnet2_aac.scoring.tuning import candidate_scores

        name = self.experiment.valid_set
        lists = self.scored(name)
        return lists, candidate_scores(lists, [clip.captions for clip in self.clips(name)])


def _samples(clip: Clip, sample_rate: int) -> Wave:
    return read_clip(clip, sample_rate).wave
