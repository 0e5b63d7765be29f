"""Stages 8 and 9: what `aac_train` is to do, and whether it may go on from what is there."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

from espnet2_aac.config import Conf, flatten
from espnet2_aac.errors import AacError, closest
from espnet2_aac.features.workspace import Workspace
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.atomic import write_text
from espnet2_aac.fileio.fingerprint import digest, file_digest
from espnet2_aac.model import POSTENCODERS
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.mixups import Mixups
from espnet2_aac.settings.trainer import RESUMABLE_KEYS
from espnet2_aac.settings.training import TrainConfig
from espnet2_aac.store.locate import model_digest
from espnet2_aac.train.examples import collect_examples
from espnet2_aac.train.summary import CHECKPOINT_FILE, SUMMARY_FILE, best_checkpoint, read_summary

logger = logging.getLogger(__name__)

_SETTINGS_FILE = "settings.json"
_INPUT = "the "  # begins the keys that hold an input's digest, such as "the data"
# Compared by what they load, so that a checkpoint can be moved.
_ADDED_KEYS = {"decoder": "bart", "augmentations": []}
_BY_CONTENT = ("encoder_conf", "tokenizer")


@dataclass(frozen=True)
class Training:
    experiment: Experiment
    stage: Literal["pretrain", "finetune"]

    @property
    def folder(self) -> Path:
        return self.experiment.folder / self.stage

    @property
    def config(self) -> TrainConfig:
        return self.experiment.pretrain if self.stage == "pretrain" else self.experiment.finetune

    @property
    def is_needed(self) -> bool:
        return self.experiment.pretrains if self.stage == "pretrain" else self.experiment.trains

    @property
    def sets(self) -> list[str]:
        """With nothing else to pre-train on, the training set serves."""
        experiment = self.experiment
        extra = [*experiment.pretrain_sets, *experiment.mixup_sets] if self.stage == "pretrain" else []
        return extra or [experiment.train_set]

    def check_config(self) -> None:
        """The part of the check that needs no data, so that it can come before any stage."""
        if self.is_needed:
            recorded = {key: value for key, value in self._recorded_settings().items() if not key.startswith(_INPUT)}
            self._refuse_changes(self._config_settings(), recorded)

    def pending(self) -> int:
        """Also writes `train.yaml`, the complete config that `aac_train` is started with."""
        if not self.is_needed:
            return 0
        settings = self._config_settings() | self._input_settings()
        self._set_aside_if_outdated(settings)
        self._refuse_changes(settings, self._recorded_settings())
        summary, best = read_summary(self.folder), best_checkpoint(self.config.trainer.best_model_criterion[0])
        if summary and summary.max_epoch == settings["max_epoch"] and (self.folder / best).exists():
            return 0
        if summary and not (self.folder / CHECKPOINT_FILE).exists():
            raise AacError(f"{self.folder}: cannot be resumed, since its {CHECKPOINT_FILE} is gone. Give a new --tag")
        (self.folder / SUMMARY_FILE).unlink(missing_ok=True)
        formats.save("training", self.folder / _SETTINGS_FILE, settings)
        write_text(self.folder / "train.yaml", yaml.safe_dump(self._train_conf(), sort_keys=False))
        if self.stage == "pretrain" and "audiocaps_train" not in self.sets:
            logger.info("No AudioCaps: pre-training uses %s alone", " and ".join(self.sets))
        return 1

    def _train_conf(self) -> Conf:
        start = self.experiment.pretrained_model or str(self.experiment.folder / "pretrain")
        return {
            "output_dir": str(self.folder),
            "workdir": self.experiment.workdir,
            "train_set": self.sets,
            "valid_set": self.experiment.valid_set,
            "pretrained_model": start if self.stage == "finetune" else None,
            "resume": True,
            **self.config.to_conf(),
        }

    def _config_settings(self) -> Conf:
        ignored = {*RESUMABLE_KEYS, *_BY_CONTENT} - {"max_epoch"}
        conf = {key: value for key, value in self.config.to_conf().items() if key not in ignored}
        return flatten(conf) | {"sets": [*self.sets, self.experiment.valid_set]}

    def _input_settings(self) -> Conf:
        experiment, workspace = self.experiment, Workspace(Path(self.experiment.workdir), self.config)
        if self.stage == "pretrain":
            Mixups(experiment).require()
        examples = collect_examples(workspace, [*self.sets, experiment.valid_set])
        settings = {
            "the encoder": workspace.pretrained.encoder_id,
            "the embedder": workspace.pretrained.embedder_id,
            "the postencoder": POSTENCODERS.source_digest(self.config.postencoder),
            "the tokenizer": file_digest(workspace.pretrained.tokenizer_file),
            "the data": digest([(example.id, example.digest, example.captions) for example in examples]),
        }
        if self.stage == "pretrain":
            return settings
        if experiment.pretrained_model:
            return settings | {"the --pretrained_model": model_digest(experiment.pretrained_model)}
        pretraining = Training(experiment, "pretrain")
        pretraining.check_config()
        if (summary := read_summary(pretraining.folder)) is None:
            raise AacError(f"{pretraining.folder}: pre-training has not finished. Run stage 8 first")
        return settings | {"the start": summary.digest}

    def _recorded_settings(self) -> Conf:
        """Empty until an epoch has finished, since before that there is nothing to lose."""
        has_work = (self.folder / CHECKPOINT_FILE).exists() or (self.folder / SUMMARY_FILE).exists()
        path = self.folder / _SETTINGS_FILE
        return _ADDED_KEYS | formats.load("training", path) if has_work and path.exists() else {}

    def _finished_epochs(self) -> int:
        return max((int(path.stem.removesuffix("epoch")) for path in self.folder.glob("[0-9]*epoch.pth")), default=0)

    def _set_aside_if_outdated(self, settings: Conf) -> None:
        """Longer pre-training was asked for, so fine-tuning starts again. The old run is kept."""
        recorded = self._recorded_settings()
        if "the start" in recorded and recorded["the start"] != settings.get("the start", recorded["the start"]):
            kept = self.folder.with_name(f"finetune.from-{recorded['the start'][:8]}")
            self.folder.rename(kept)
            logger.info("Pre-training has a new best epoch, so fine-tuning starts again; the old run is in %s", kept)

    def _refuse_changes(self, settings: Conf, recorded: Conf) -> None:
        if not recorded:
            return
        changes = []
        for key in recorded | settings:
            if recorded.get(key) == settings.get(key):
                continue
            if key != "max_epoch" or settings[key] < self._finished_epochs():
                changes.append(_change(key, recorded, settings))
        if changes:
            raise AacError(
                f"{self.folder}: was trained with other settings: {'; '.join(changes)}. Give a new --tag to train "
                "beside it, or delete that folder. Only more epochs resume a run"
            )


def _change(key: str, recorded: Conf, settings: Conf) -> str:
    if key.startswith(_INPUT):
        return f"{key} has changed"
    if key in recorded:
        return f"{key} was {recorded[key]} and is now {settings.get(key, 'not set')}"
    # It may be a slip of the pen: a component's own keys are checked only later, when it is built.
    group, _, name = key.rpartition(".")
    siblings = [other.rpartition(".")[2] for other in recorded if other.rpartition(".")[0] == group]
    return f"{key} is a new key{closest(name, siblings)}"
