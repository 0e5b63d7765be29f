"""The model that stages 10 to 14 use: the trained one, one of its checkpoints, or one from elsewhere."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from espnet2_aac.errors import AacError, NotMadeYet
from espnet2_aac.fileio.fingerprint import Fingerprint, file_digest
from espnet2_aac.fileio.output import Stamped
from espnet2_aac.pipeline import Pipeline
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.store.card import CARD_FILE, ENCODER_FILE, TOKENIZER_FILE, WEIGHTS_FILE, ModelCard, read_card
from espnet2_aac.store.locate import model_digest
from espnet2_aac.train.summary import read_summary

if TYPE_CHECKING:
    from espnet2_aac.store.trained import TrainedModel


@dataclass(frozen=True)
class Import(Stamped):
    """A model from elsewhere, copied into the experiment in our format."""

    name, stage = "import", 10
    experiment: Experiment

    @property
    def folder(self) -> Path:
        return self.experiment.folder / "imported"

    @cached_property
    def fingerprint(self) -> Fingerprint:
        files = CARD_FILE, WEIGHTS_FILE, ENCODER_FILE, TOKENIZER_FILE
        return Fingerprint(self.folder, self.name, model_digest(self.experiment.inference_aac_model), files)

    def write(self, device: str) -> None:
        from espnet2_aac.store.load import load_model
        from espnet2_aac.store.pack import save_folder

        allowed = [*self.experiment.pretrain.component_names, *self.experiment.inference.rerank_conf]
        save_folder(load_model(self.experiment.inference_aac_model, allowed), self.folder)


@dataclass(frozen=True)
class ModelSource:
    experiment: Experiment

    @property
    def folder(self) -> Path:
        return self.experiment.phases[-1].folder if self.experiment.trains else Import(self.experiment).folder

    @cached_property
    def digest(self) -> str:
        """Changes when the weights do. Raises if there are none yet."""
        checkpoint = self.experiment.inference_aac_model
        if not self.experiment.trains:
            if not (fingerprint := Import(self.experiment).fingerprint).matches():
                raise AacError(f"{self.folder}: {checkpoint} has not been fetched. Run stage 10 first")
            return fingerprint.value
        if checkpoint:
            if not (self.folder / checkpoint).is_file():
                present = ", ".join(sorted(path.name for path in self.folder.glob("*.pth"))) or "none"
                raise AacError(f"{self.folder / checkpoint}: no such checkpoint. There are: {present}")
            return file_digest(self.folder / checkpoint)
        if (summary := read_summary(self.folder)) is None:
            raise NotMadeYet(f"{self.folder}: no finished model", 9, ", or give --inference_aac_model")
        return summary.digest

    @cached_property
    def card(self) -> ModelCard:
        _ = self.digest  # for its message if there is no model
        return read_card(self.folder)

    def pipeline(self, device: str) -> Pipeline:
        if device not in self._pipelines:
            self._pipelines[device] = Pipeline([self.card], lambda: [self.load()], self.experiment.inference, device)
        return self._pipelines[device]

    def load(self) -> "TrainedModel":
        from espnet2_aac.store.load import load_model

        checkpoint = self.experiment.inference_aac_model if self.experiment.trains else ""
        return load_model(self.folder / checkpoint, allow_import=True)  # its names came from the user's config

    @cached_property
    def _pipelines(self) -> dict[str, Pipeline]:
        return {}
