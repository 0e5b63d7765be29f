"""Stage 12: `scores.json` and `report.html` for a set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from espnet2_aac.errors import AacError
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.datadir import Clip
from espnet2_aac.fileio.fingerprint import Fingerprint, digest, file_digest
from espnet2_aac.fileio.formats import Record
from espnet2_aac.fileio.output import Stamped
from espnet2_aac.recipe.experiment import PLAN_FILE, Experiment
from espnet2_aac.recipe.reranking import CAPTIONS_FILE, RANKED_FILE, RERANK_FILE, Reranker, Reranking
from espnet2_aac.recipe.statement import all_settings, heading, statement
from espnet2_aac.scoring import catalog
from espnet2_aac.scoring.join import candidates_for
from espnet2_aac.scoring.sounds import sound_metrics
from espnet2_aac.scoring.tuning import candidate_scores, oracle_score
from espnet2_aac.store.nbest import read_nbest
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
class Scoring(Stamped):
    name, stage = "scores", 12
    reranker: Reranker
    set_name: str

    @property
    def folder(self) -> Path:
        return self.reranker.experiment.decode_dir(self.set_name)

    @cached_property
    def statement(self) -> list[str]:
        edited = self._captions.fingerprint.changed_files()
        return statement(self.reranker, self.set_name) + [f"{path.name} was changed after stage 11." for path in edited]

    @cached_property
    def fingerprint(self) -> Fingerprint:
        experiment = self.reranker.experiment
        self._captions.require(editable=[CAPTIONS_FILE])
        references = [(clip.captions, clip.path) for clip in self.reranker.clips(self.set_name)]
        if not references[0][0]:
            raise AacError(
                f"{self.set_name} has no captions to score against. To caption it, use stage 14 or --stop-stage 11"
            )
        inputs = (
            self._captions.fingerprint.value,
            file_digest(self.folder / CAPTIONS_FILE),
            references,
            experiment.metrics,
        )
        # Version 1 worded its statement otherwise, and counted a sound that is named twice as right.
        stored = (formats.load_if_whole("scores", self.folder / SCORES_FILE) or {}).get("system", {})
        has_sounds = (experiment.workspace.data(self.set_name) / "sounds").exists()
        former = () if has_sounds else (digest(*inputs, stored.get("departures")),)
        return Fingerprint(
            self.folder, self.name, digest(inputs, self.statement), (SCORES_FILE, REPORT_FILE), (), former
        )

    def is_current(self) -> bool:
        """Not while a metric is missing that has since been installed, or that failed and may now succeed."""
        if not super().is_current():
            return False
        return (
            bool(self.reranker.experiment.metrics) or self.read()["not_computed"].keys() <= catalog.obstacles().keys()
        )

    def read(self) -> Record:
        self.require(editable=[REPORT_FILE])
        return formats.load("scores", self.folder / SCORES_FILE)

    def write(self, device: str) -> None:
        from espnet2_aac.scoring.report import write_report

        experiment, clips, folder = self.reranker.experiment, self.reranker.clips(self.set_name), self.folder
        stored = read_nbest(folder / RANKED_FILE)
        lists = [stored[clip.id].hypotheses for clip in clips]
        captions = candidates_for([clip.name for clip in clips], folder / CAPTIONS_FILE)
        record = evaluate_set(experiment, self.set_name, clips, captions).to_record()
        record["system"] = {
            "model": self.reranker.source.digest,
            "method": experiment.inference.method,
            "departures": self.statement,
            "settings": all_settings(experiment),
            "oracle_cider_d": record["cider_d"] and oracle_score(candidate_scores(lists, [c.captions for c in clips])),
            "without_fluent_candidate": sum(nbest[0].fluent is False for nbest in lists),
            **formats.load("ranked", folder / RERANK_FILE),
        }
        title = f"{experiment.tag}, {experiment.inference_tag}: {self.set_name}"
        write_report(
            folder / REPORT_FILE,
            title,
            clips,
            lists,
            record,
            self.statement,
            self._draw_curves(),
            audio=not clips[0].no_audio,
            notes_heading=heading(experiment),
        )
        formats.save("scores", folder / SCORES_FILE, record)
        experiment.save(folder.parent / PLAN_FILE)  # so that stage 14 can name this decoding

    @cached_property
    def _captions(self) -> Reranking:
        return Reranking(self.reranker, self.set_name)

    def _draw_curves(self) -> Path | None:
        from espnet2_aac.scoring.plots import plot_curves

        experiment = self.reranker.experiment
        histories = {phase.name: s.history for phase in experiment.phases if (s := read_summary(phase.folder))}
        if not histories:
            return None
        plot_curves(histories, path := experiment.folder / "curves.png")
        return path
