"""The model that stages 10 to 14 use: the fine-tuned one, one of its checkpoints, or one from elsewhere."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.fingerprint import Fingerprint, file_digest
from espnet2_aac.pipeline import Pipeline
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.step import Fingerprinted
from espnet2_aac.store.card import CARD_FILE, WEIGHTS_FILE, ModelCard, read_card
from espnet2_aac.store.locate import model_digest
from espnet2_aac.train.summary import read_summary

if TYPE_CHECKING:
    from espnet2_aac.store.trained import TrainedModel


@dataclass(frozen=True)
class ModelSource(Fingerprinted):
    """As a step, it copies a model from elsewhere into the experiment, in our format."""

    experiment: Experiment

    @property
    def folder(self) -> Path:
        return self.experiment.folder / ("finetune" if self.experiment.trains else "imported")

    def fingerprints(self) -> dict[str, Fingerprint]:
        if self.experiment.trains:
            return {}
        return {"": Fingerprint(self.folder, "import", self._source_digest, (CARD_FILE, WEIGHTS_FILE))}

    @cached_property
    def _source_digest(self) -> str:
        return model_digest(self.experiment.inference_aac_model)

    def make(self, part: str) -> None:
        from espnet2_aac.store.load import load_model
        from espnet2_aac.store.pack import save_folder

        allowed = self.experiment.pretrain.component_names
        save_folder(load_model(self.experiment.inference_aac_model, allowed), self.folder)

    @cached_property
    def digest(self) -> str:
        """Changes when the weights do. Raises if there are none yet."""
        checkpoint = self.experiment.inference_aac_model
        if not self.experiment.trains:
            if self.pending():
                raise AacError(f"{self.folder}: {checkpoint} has not been fetched. Run stage 10 first")
            return self._source_digest
        if checkpoint:
            if not (self.folder / checkpoint).is_file():
                present = ", ".join(sorted(path.name for path in self.folder.glob("*.pth"))) or "none"
                raise AacError(f"{self.folder / checkpoint}: no such checkpoint. There are: {present}")
            return file_digest(self.folder / checkpoint)
        if (summary := read_summary(self.folder)) is None:
            raise AacError(f"{self.folder}: no finished model. Run stages 8 and 9 first, or give --inference_aac_model")
        return summary.digest

    @cached_property
    def card(self) -> ModelCard:
        _ = self.digest  # for its message if there is no model
        return read_card(self.folder)

    def pipeline(self, device: str) -> Pipeline:
        return Pipeline([self.card], lambda: [self.load()], self.experiment.inference, device)

    def load(self) -> "TrainedModel":
        from espnet2_aac.store.load import load_model

        checkpoint = self.experiment.inference_aac_model if self.experiment.trains else ""
        return load_model(self.folder / checkpoint, allow_import=True)  # its names came from the user's config
