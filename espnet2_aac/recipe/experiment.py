"""All settings of one `run.sh` call, resolved once and stored for its steps to read."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from espnet2_aac.features.workspace import Workspace
from espnet2_aac.fileio import formats
from espnet2_aac.settings.inference import InferenceConfig
from espnet2_aac.settings.mixups import LlmSettings
from espnet2_aac.settings.training import TrainConfig
from espnet2_aac.validation import build, require, settings

PLAN_FILE = "experiment.json"


@settings
class Experiment:
    """`aac.sh` explains each option."""

    workdir: str
    tag: str
    train_set: str
    valid_set: str
    test_sets: tuple[str, ...]
    pretrain_sets: tuple[str, ...]
    mixup_source: Literal["published", "llm", "rule", "none"]
    mixup_count: int
    mixup_file: str
    mixup_fluency: bool
    llm: LlmSettings | None
    pretrain: TrainConfig
    finetune: TrainConfig
    pretrained_model: str
    inference: InferenceConfig
    inference_tag: str
    inference_aac_model: str
    metrics: tuple[str, ...]
    ngpu: int
    other_encoder_args: str
    submission_set: str
    submission_label: str
    submission_template: str
    submission_report: str

    def __post_init__(self) -> None:
        require(self.train_set and self.valid_set and self.test_sets, "name a train_set, a valid_set and test_sets")
        require(self.mixup_count > 0, "mixup_count must be above 0")
        for name in self.tag, self.inference_tag, *self.training_sets, *self.decoded_sets:
            require("/" not in name and name not in ("", ".", ".."), f"{name!r} cannot be the name of a folder")

    @classmethod
    def load(cls, path: Path) -> Self:
        return build(cls, formats.load("experiment", path), str(path))

    def save(self, path: Path) -> None:
        formats.save("experiment", path, asdict(self))

    @property
    def folder(self) -> Path:
        return Path(self.workdir, "exp", self.tag)

    def decode_dir(self, name: str) -> Path:
        return self.folder / "decode" / self.inference_tag / name

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace(Path(self.workdir), self.pretrain)

    @property
    def trains(self) -> bool:
        """False when stages 10 to 14 are given a model from elsewhere."""
        model = self.inference_aac_model
        return not model or (model.endswith(".pth") and "/" not in model)

    @property
    def pretrains(self) -> bool:
        return self.trains and not self.pretrained_model

    @property
    def mixup_sets(self) -> list[str]:
        return [f"mixup_{self.mixup_source}"] if self.pretrains and self.mixup_source != "none" else []

    @property
    def training_sets(self) -> list[str]:
        """The recorded sets that are trained on, without the mix-ups."""
        if not self.trains:
            return []
        return list(dict.fromkeys([*self.pretrain_sets, self.train_set])) if self.pretrains else [self.train_set]

    @property
    def decoded_sets(self) -> list[str]:
        """The validation set is sampled too, so that reranking weights can be tuned at any later time."""
        if self.inference.method == "beam":
            return list(self.test_sets)
        return list(dict.fromkeys([self.valid_set, *self.test_sets]))

    @property
    def recorded_sets(self) -> list[str]:
        return list(dict.fromkeys([*self.training_sets, self.valid_set, *self.test_sets]))
