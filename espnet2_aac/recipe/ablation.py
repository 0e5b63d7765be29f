"""Writes the paper's Table 2, with a tenth row for consensus, as a comparison of the runs that `ablation.sh` made."""

from dataclasses import dataclass
from functools import cached_property

from espnet2_aac.cache.keys import digest
from espnet2_aac.cache.results import WholeResult
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.data.atomic import write_text
from espnet2_aac.errors import AacError, NotMadeYet
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.reranking import Reranker
from espnet2_aac.recipe.scoring import Scoring
from espnet2_aac.recipe.variants import variant_of
from espnet2_aac.reports.tables import escaped

_TABLE_FILE, _PLOT_FILE = "ABLATION.md", "ablation.png"
_METRICS = ("meteor", "cider_d", "spice", "spider", "spider_fl", "fense", "sound_f1")
# Each row's model and decoding, as `variant_of` knows them.
_ROWS = {
    "Full model": ("full", "hybrid"),
    "Decoder reranking only": ("full", "decoder"),
    "Encoder reranking only": ("full", "encoder"),
    "Beam search": ("full", "beam"),
    "No mix-ups": ("no_mixup", "hybrid"),
    "No mix-ups, beam search": ("no_mixup", "beam"),
    "No embedding loss, beam search": ("no_embedding", "beam"),
    "Other encoder": ("other_encoder", "hybrid"),
    "Other encoder, beam search": ("other_encoder", "beam"),
    "Full model with consensus": ("full", "consensus"),
}


@dataclass(frozen=True)
class Ablation(WholeResult):
    """The ablation's table and plot, on the first test set."""

    name, stage = "ablation", 12
    experiment: Experiment

    @cached_property
    def stamp(self) -> Stamp:
        scored, not_run = self._rows
        key = digest({name: scoring.read() for name, scoring in scored.items()}, not_run)
        return Stamp(self.experiment.folder, self.name, key, (_TABLE_FILE, _PLOT_FILE))

    def write(self, device: str) -> None:
        from espnet2_aac.reports.compare import compare
        from espnet2_aac.reports.plots import write_plot
        from espnet2_aac.reports.tables import as_markdown

        scored, not_run = self._rows
        records = {name: scoring.read() for name, scoring in scored.items()}
        metrics = [name for name in _METRICS if all(record.get(name) is not None for record in records.values())]
        names = [(str(scoring.folder), name) for name, scoring in scored.items()]
        tables = compare([scoring.folder for scoring in scored.values()], (), metrics, None, names)
        notes = [f"Not run: {name}: {cause}." for name, cause in not_run.items()]
        for name, record in records.items():
            if tuning := record["system"]["tuning"]:
                weights = ", ".join(f"{scorer} {weight:g}" for scorer, weight in tuning["weights"].items())
                notes.append(f"{name} has the weights {weights}, tuned by CIDEr-D on {self.experiment.valid_set}.")
        if not self.experiment.pretrain_sets:
            notes.append(
                f"Without mix-ups, {self.experiment.train_set} is pre-trained on for the same number of updates."
            )
        if not self.experiment.inference.fluency:
            notes.append("No fluency filter in reranking.")
        title, bullets = f"# Ablation of {escaped(self.experiment.tag)}", "\n".join(f"- {escaped(n)}" for n in notes)
        write_plot(tables, self.folder / _PLOT_FILE)
        write_text(
            self.folder / _TABLE_FILE, f"{title}\n\n{as_markdown(tables)}\n{bullets}\n\n![Differences]({_PLOT_FILE})\n"
        )

    @cached_property
    def _rows(self) -> tuple[dict[str, Scoring], dict[str, str]]:
        """The scores of each row that has been run, and for each other row the reason why it has none."""
        scored, not_run = {}, {}
        for name, (model, decoding) in _ROWS.items():
            try:
                scoring = Scoring(Reranker(variant_of(self.experiment, model, decoding)), self.experiment.test_sets[0])
                scoring.read()
                scored[name] = scoring
            except AacError as error:
                if model == "full":
                    raise
                not_run[name] = error.cause if isinstance(error, NotMadeYet) else str(error)
        return scored, not_run
