"""All settings of one `run.sh` call, resolved once and stored for its steps to read."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from espnet2_aac.cache.keys import digest
from espnet2_aac.config.inference import InferenceConfig
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.config.validation import build, require, settings
from espnet2_aac.data import formats
from espnet2_aac.dumps.workspace import LEFT_OUT_FILE, Workspace
from espnet2_aac.mixup.prompt import LlmSettings

PLAN_FILE = "experiment.json"


@dataclass(frozen=True)
class Phase:
    """Of training: a config, its data and its start."""

    name: str
    folder: Path
    config: TrainConfig
    sets: tuple[str, ...]  # the recorded ones
    with_mixups: bool
    start: "Phase | str | None"  # the phase before it, or a model from elsewhere


@settings
class Experiment:
    """`options.sh` explains each option. One that version 1 lacked has a default here."""

    workdir: str
    tag: str
    train_set: str
    valid_set: str
    test_sets: tuple[str, ...]
    pretrain_sets: tuple[str, ...]
    mixup_source: Literal["published", "llm", "rule", "none"]
    mixup_count: PositiveInt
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
    ngpu: NonNegativeInt
    other_encoder_args: str
    submission_set: str
    submission_label: str
    submission_template: str
    submission_report: str
    pretrain_tag: str = ""
    max_bad_share: Annotated[float, Field(ge=0, lt=1)] = 0.1
    compare_with_paper: bool = False
    score_valid: bool = False
    ensemble_tags: tuple[str, ...] = ()
    retrieval: bool = False
    reward: TrainConfig | None = None
    finetune_tag: str = ""

    def __post_init__(self) -> None:
        require(self.train_set and self.valid_set and self.test_sets, "name a train_set, a valid_set and test_sets")
        require(
            not (self.pretrain_tag and self.pretrained_model), "give --pretrain_tag or --pretrained_model, not both"
        )
        names = self.tag, self.pretrain_tag or self.tag, self.inference_tag, *self.training_sets, *self.decoded_sets
        for name in *names, self.finetune_tag or self.tag, *self.ensemble_tags:
            require("/" not in name and name not in ("", ".", ".."), f"{name!r} cannot be the name of a folder")
        if self.ensemble_tags:
            require(len(self.ensemble_tags) > 1, "--ensemble_tags takes two tags or more")
            require(self.tag not in self.ensemble_tags, f"the ensemble needs a --tag of its own, not {self.tag!r}")
            require(not self.imports, "with --ensemble_tags, --inference_aac_model names each member's checkpoint")

    @classmethod
    def load(cls, path: Path) -> Self:
        return build(cls, formats.load("experiment", path), str(path))

    def save(self, path: Path) -> None:
        formats.save("experiment", path, asdict(self))

    def save_for_run(self) -> Path:
        """Under a name of its own, since another run of the same tag may have other settings."""
        self.save(path := self.folder / "plans" / f"{digest(self)}.json")
        return path

    @property
    def folder(self) -> Path:
        return Path(self.workdir, "exp", self.tag)

    def decode_dir(self, name: str) -> Path:
        return self.folder / "decode" / self.inference_tag / name

    @cached_property
    def workspace(self) -> Workspace:
        """Only a set that is pre-trained on, and nothing else, may have bad clips."""
        tolerant = set(self.training_sets) - {self.train_set, self.valid_set, *self.test_sets}
        shares, left_out = dict.fromkeys(tolerant, self.max_bad_share), self.folder / LEFT_OUT_FILE
        return Workspace(Path(self.workdir), self.pretrain, self.training_sets, self.pretrained_model, shares, left_out)

    @property
    def phases(self) -> list[Phase]:
        """Stage 8 runs pre-training and stage 9 the rest. With nothing else to pre-train on, the train_set serves."""
        if not self.trains:
            return []
        phases: list[Phase] = []
        if self.pretrains:
            folder = self.folder.with_name(self.pretrain_tag or self.finetune_tag or self.tag) / "pretrain"
            sets = self.pretrain_sets or (() if self.has_mixups else (self.train_set,))
            phases.append(Phase("pretrain", folder, self.pretrain, sets, self.has_mixups, None))
        start = phases[-1] if phases else self.pretrained_model
        folder = self.folder.with_name(self.finetune_tag or self.tag) / "finetune"
        phases.append(Phase("finetune", folder, self.finetune, (self.train_set,), False, start))
        if self.reward:
            phases.append(Phase("reward", self.folder / "reward", self.reward, (self.train_set,), False, phases[-1]))
        return phases

    @property
    def trains(self) -> bool:
        return not self.imports and not self.ensemble_tags

    @property
    def imports(self) -> bool:
        """Whether stages 10 to 14 are given a model from elsewhere."""
        model = self.inference_aac_model
        return bool(model) and not (model.endswith(".pth") and "/" not in model)

    @property
    def pretrains(self) -> bool:
        return self.trains and not self.pretrained_model

    @property
    def has_mixups(self) -> bool:
        return self.pretrains and self.mixup_source != "none"

    @property
    def training_sets(self) -> list[str]:
        """The recorded sets that are trained on, without the mix-ups."""
        if not self.trains:
            return []
        return list(dict.fromkeys([*self.pretrain_sets, self.train_set])) if self.pretrains else [self.train_set]

    @property
    def scored_sets(self) -> list[str]:
        return list(dict.fromkeys([*self.test_sets, *[self.valid_set] * self.score_valid]))

    @property
    def decoded_sets(self) -> list[str]:
        """The validation set is sampled too, so that reranking weights can be tuned at any later time."""
        if self.inference.method == "beam":
            return self.scored_sets
        return list(dict.fromkeys([self.valid_set, *self.test_sets]))

    @property
    def recorded_sets(self) -> list[str]:
        return list(dict.fromkeys([*self.training_sets, self.valid_set, *self.test_sets]))
