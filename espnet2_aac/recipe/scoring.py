"""Stage 12: `scores.json` and `report.html` for each test set."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from espnet2_aac.errors import AacError
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.datadir import Clip, read_notes
from espnet2_aac.fileio.fingerprint import Fingerprint, digest, file_digest
from espnet2_aac.fileio.formats import Record
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.reranking import CAPTIONS_FILE, RANKED_FILE, WEIGHTS_FILE, Reranking
from espnet2_aac.recipe.step import Fingerprinted
from espnet2_aac.scoring import catalog
from espnet2_aac.scoring.join import candidates_for
from espnet2_aac.scoring.sounds import sound_metrics
from espnet2_aac.settings.inference import InferenceConfig
from espnet2_aac.store.nbest import read_nbest
from espnet2_aac.train.departures import differences
from espnet2_aac.train.summary import read_summary

if TYPE_CHECKING:
    from espnet2_aac.scoring.metrics import Evaluation

SCORES_FILE, REPORT_FILE = "scores.json", "report.html"


def evaluate_set(experiment: Experiment, name: str, clips: Sequence[Clip], captions: Sequence[str]) -> "Evaluation":
    from espnet2_aac.scoring.metrics import evaluate

    # By name, as `espnet2-aac score` orders them, so that both draw the same resamples.
    clips, captions = zip(*sorted(zip(clips, captions, strict=True), key=lambda pair: pair[0].name), strict=True)
    evaluation = evaluate(
        [clip.name for clip in clips], captions, [clip.captions for clip in clips], experiment.metrics
    )
    sounds = sound_metrics(experiment.workspace.data(name), [clip.id for clip in clips], captions)
    return replace(evaluation, metrics=evaluation.metrics | sounds)


@dataclass(frozen=True)
class Scoring(Fingerprinted):
    experiment: Experiment

    @cached_property
    def reranking(self) -> Reranking:
        return Reranking(self.experiment, self.experiment.test_sets)

    def fingerprints(self) -> dict[str, Fingerprint]:
        self.reranking.require()
        fingerprints = {}
        for name, captions in self.reranking.fingerprints().items():
            references = [(clip.captions, clip.path) for clip in self.reranking.clips(name)]
            if not references[0][0]:
                raise AacError(
                    f"{name} has no captions to score against. To caption it, use stage 14 or --stop-stage 11"
                )
            value = digest(
                captions.value,
                file_digest(captions.folder / CAPTIONS_FILE),
                references,
                self.experiment.metrics,
                self._departures(name),
            )
            fingerprints[name] = Fingerprint(captions.folder, "scores", value, (SCORES_FILE, REPORT_FILE))
        return fingerprints

    def is_current(self, fingerprint: Fingerprint) -> bool:
        """Not while a metric is missing that has since been installed, or that failed and may now succeed."""
        if not fingerprint.is_current():
            return False
        missing = formats.load("scores", fingerprint.folder / SCORES_FILE)["not_computed"]
        return bool(self.experiment.metrics) or missing.keys() <= catalog.obstacles().keys()

    def read(self, name: str) -> Record:
        if not self.fingerprints()[name].is_current():
            raise AacError(f"{self.experiment.decode_dir(name)}: no scores for these settings. Run stage 12 first")
        return formats.load("scores", self.experiment.decode_dir(name) / SCORES_FILE)

    def make(self, part: str) -> None:
        from espnet2_aac.scoring.report import write_report
        from espnet2_aac.scoring.tuning import candidate_scores, oracle_score

        experiment, clips, folder = self.experiment, self.reranking.clips(part), self.experiment.decode_dir(part)
        stored = read_nbest(folder / RANKED_FILE)
        lists = [stored[clip.id].hypotheses for clip in clips]
        captions = candidates_for([clip.name for clip in clips], folder / CAPTIONS_FILE)
        record = evaluate_set(experiment, part, clips, captions).to_record()
        record["system"] = {
            "model": self.reranking.source.digest,
            "method": experiment.inference.method,
            "departures": self._departures(part),
            "oracle_cider_d": record["cider_d"] and oracle_score(candidate_scores(lists, [c.captions for c in clips])),
            "without_fluent_candidate": sum(nbest[0].fluent is False for nbest in lists),
            **formats.load("ranked", folder / WEIGHTS_FILE),
        }
        title = f"{experiment.tag}, {experiment.inference_tag}: {part}"
        write_report(folder / REPORT_FILE, title, clips, lists, record, self._departures(part), self._draw_curves())
        formats.save("scores", folder / SCORES_FILE, record)

    def _draw_curves(self) -> Path | None:
        from espnet2_aac.scoring.plots import plot_curves

        summaries = {stage: read_summary(self.experiment.folder / stage) for stage in ("pretrain", "finetune")}
        histories = {stage: summary.history for stage, summary in summaries.items() if summary}
        if not histories or not self.experiment.trains:
            return None
        plot_curves(histories, path := self.experiment.folder / "curves.png")
        return path

    def _departures(self, name: str) -> list[str]:
        config = self.experiment.inference
        unused = ("beam_conf",) if config.method == "sample" else ("sample_conf", "rerank_conf", "embedder", "fluency_")
        changed = differences(asdict(config), asdict(InferenceConfig()))
        without_effect = ("seed", "batch_size", "tune_rerank", *unused)
        decoding = [text for key, text in changed.items() if key != "fluency" and not key.startswith(without_effect)]
        found = [*self.reranking.source.card.departures, *read_notes(self.experiment.workspace.data(name))]
        if decoding:
            found.append(f"Decoding: {', '.join(decoding)}.")
        if config.method == "sample" and not config.fluency:
            found.append("No fluency filter in reranking.")
        return list(dict.fromkeys(found))
