"""The paper's Table 2, and a tenth row for consensus, from the stored n-best lists of four models."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from espnet2_aac.cache.keys import digest, signature
from espnet2_aac.cache.results import WholeResult
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.config.inference import PAPER_WEIGHTS
from espnet2_aac.errors import AacError, NotMadeYet
from espnet2_aac.metrics import catalog
from espnet2_aac.progress import progress
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.reranking import Reranker
from espnet2_aac.recipe.scoring import evaluate_set
from espnet2_aac.recipe.variants import variant_of

TABLE_FILE, PLOT_FILE = "ABLATION.md", "ablation.png"

_HYBRID = PAPER_WEIGHTS
# A row's model, and the weights from which its tuning starts. None is beam search.
_ROWS: dict[str, tuple[str, dict[str, float] | None]] = {
    "Full model": ("full", _HYBRID),
    "Decoder reranking only": ("full", _HYBRID | {"decoder": 1, "encoder": 0}),
    "Encoder reranking only": ("full", _HYBRID | {"decoder": 0, "encoder": 1}),
    "Beam search": ("full", None),
    "No mix-ups": ("no_mixup", _HYBRID),
    "No mix-ups, beam search": ("no_mixup", None),
    "No embedding loss, beam search": ("no_embedding", None),
    "Other encoder": ("other_encoder", _HYBRID),
    "Other encoder, beam search": ("other_encoder", None),
    "Full model with consensus": ("full", _HYBRID | {"consensus": 0.01}),
}


@dataclass(frozen=True)
class Ablation(WholeResult):
    """Scored on the first test set."""

    name, stage = "ablation", 12
    experiment: Experiment

    @property
    def folder(self) -> Path:
        return self.experiment.folder

    @cached_property
    def stamp(self) -> Stamp:
        config = self.experiment.inference
        inputs = [
            run
            if isinstance(run, str)
            else (run.decoding(self._set).digest, run.clips(self._set), method == "sample" and run.tuning_inputs())
            for (_, method), run in self._runs.items()
        ]
        rerankers = signature(config.embedder), config.fluency and signature(config.fluency_detector)
        value = digest(inputs, rerankers, self.experiment.metrics, catalog.obstacles())
        return Stamp(self.folder, self.name, value, (TABLE_FILE, PLOT_FILE))

    def write(self, device: str) -> None:
        from espnet2_aac.reports.ablation_table import Row, write_ablation

        rows, notes = [], self._notes()
        for name, (model, start) in progress(_ROWS.items(), "rows"):
            run = self._runs[model, "sample" if start else "beam"]
            if isinstance(run, str):
                rows.append(Row(name, None, None))
                notes.append(f"Not run: {name}: {run}.")
                continue
            weights = run.tune(start, device).weights if start else None
            captions = [nbest[0].text for nbest in run.ranked(self._set, weights or _HYBRID, device)]
            rows.append(Row(name, evaluate_set(self.experiment, self._set, run.clips(self._set), captions), weights))
        folder = self.experiment.folder
        write_ablation(folder / TABLE_FILE, folder / PLOT_FILE, f"{self.experiment.tag} on {self._set}", rows, notes)

    @property
    def _set(self) -> str:
        return self.experiment.test_sets[0]

    @cached_property
    def _runs(self) -> dict[tuple[str, str], Reranker | str]:
        """By model and method: its n-best lists, or why there are none."""
        runs: dict[tuple[str, str], Reranker | str] = {}
        for key in dict.fromkeys((model, "sample" if start else "beam") for model, start in _ROWS.values()):
            try:
                runs[key] = run = Reranker(variant_of(self.experiment, *key))
                run.decoding(self._set).require()
            except AacError as error:
                if key[0] == "full":
                    raise
                runs[key] = error.cause if isinstance(error, NotMadeYet) else str(error)
        return runs

    def _notes(self) -> list[str]:
        experiment = self.experiment
        notes = {
            f"Weights are decoder / encoder / consensus, tuned by CIDEr-D on {experiment.valid_set}.": True,
            f"The other encoder: `{experiment.other_encoder_args}`.": experiment.other_encoder_args,
            f"There is no AudioCaps, so the model without mix-ups pre-trains on {experiment.train_set} itself, "
            "for the same number of updates.": not experiment.pretrain_sets,
            "No fluency filter in reranking.": not experiment.inference.fluency,
        }
        return [note for note, holds in notes.items() if holds]
