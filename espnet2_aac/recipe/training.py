"""Stages 8 and 9: a phase of training, and whether it may go on from what is there."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import yaml

from espnet2_aac.cache.keys import code_digest, digest, file_digest
from espnet2_aac.cache.results import Piece, Result
from espnet2_aac.data.atomic import write_text
from espnet2_aac.dumps.workspace import encoder_id
from espnet2_aac.errors import AacError
from espnet2_aac.model import DECODERS, FUSIONS, LOSSES, POSTENCODERS
from espnet2_aac.model_io.files import model_digest
from espnet2_aac.recipe.experiment import Experiment, Phase
from espnet2_aac.recipe.mixups import mixup_sets
from espnet2_aac.recipe.model_check import require_current_left_out
from espnet2_aac.train import AUGMENTATIONS
from espnet2_aac.train.batches import MIXUPS, check_set_weights
from espnet2_aac.train.examples import check_own_start
from espnet2_aac.train.folder import (
    CHECKPOINT_FILE,
    MODEL_FILES,
    SUMMARY_FILE,
    TrainingRecord,
    best_checkpoint,
    changes,
    config_record,
    is_average,
    model_files,
    read_record,
    read_summary,
)
from espnet2_aac.train.progress import PROGRESS_FILE
from espnet2_aac.train.run import TrainingRun

logger = logging.getLogger(__name__)

_KEEPS_ONE = "keeps only one epoch. Set keep_nbest_models in its config to the number that is to be averaged"


def _averages(phase: Phase) -> bool:
    return max(phase.config.trainer.keep_nbest_models, default=1) > 1


@dataclass(frozen=True)
class Training(Result):
    experiment: Experiment
    phase: Phase

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.phase.name

    @property
    def folder(self) -> Path:
        return self.phase.folder

    @property
    def lock(self) -> Path:
        return self.folder.with_name(f".{self.name}.lock")  # beside it, since the folder may be set aside

    @cached_property
    def run(self) -> TrainingRun:
        experiment, phase = self.experiment, self.phase
        sets = [*phase.sets, *(mixup_sets(experiment) if phase.with_mixups else ())]
        start = str(phase.start.folder) if isinstance(phase.start, Phase) else phase.start
        return TrainingRun(
            self.folder, experiment.workspace, phase.config, sets, experiment.valid_set, start, phase.name
        )

    def check_config(self) -> None:
        """The part of the check that needs no data, so that it can come before any stage."""
        self._check_checkpoint_names()
        sets = [*self.phase.sets, *[MIXUPS] * self.phase.with_mixups]
        check_set_weights(self.phase.config.set_weights, sets)
        check_own_start(self.phase.config.own_start_token, sets)
        if recorded := read_record(self.folder):
            self._refuse_changes(recorded, TrainingRecord(self._config, recorded.inputs))

    def is_current(self) -> bool:
        if self._outdated_start():
            return False
        if recorded := read_record(self.folder):
            self._refuse_changes(recorded, self._wanted)
        summary, options = read_summary(self.folder), self.phase.config.trainer
        files = (best_checkpoint(options.best_model_criterion[0]), *MODEL_FILES)
        whole = all((self.folder / name).exists() for name in files) and not model_files(self.folder).changed_files()
        if summary and summary.max_epoch == options.max_epoch and whole:
            return True
        if (self.folder / SUMMARY_FILE).exists() and not (self.folder / CHECKPOINT_FILE).exists():
            raise AacError(f"{self.folder}: cannot be resumed, since its {CHECKPOINT_FILE} is gone. Give a new --tag")
        return False

    def begin(self) -> list[Piece]:
        if start := self._outdated_start():
            self.folder.rename(kept := self.folder.with_name(f"{self.name}.from-{start[:8]}"))
            logger.info(
                "The phase before has a new best epoch, so %s starts again; the old run is in %s", self.name, kept
            )
        for name in SUMMARY_FILE, PROGRESS_FILE:
            (self.folder / name).unlink(missing_ok=True)
        self._wanted.save(self.folder)
        write_text(self.folder / "train.yaml", yaml.safe_dump(self._for_aac_train(), sort_keys=False))
        return [[]]

    def make(self, piece: Piece, device: str) -> None:
        from espnet2_aac.tasks.aac import AACTask

        AACTask.train(self.run, ngpu=self.experiment.ngpu, resume=True)

    def finish(self) -> None:
        (self.folder / PROGRESS_FILE).unlink(missing_ok=True)

    def _check_checkpoint_names(self) -> None:
        """An average of one epoch is that epoch, and ESPnet would not say so."""
        options, start = self.phase.config.trainer, self.phase.start
        if options.start_from and start is None:
            raise AacError(f"start_from: no phase comes before {self.name}. It belongs in the config of a later one")
        if isinstance(start, Phase) and is_average(options.start_from or "") and not _averages(start):
            raise AacError(f"start_from is {options.start_from}, but {start.name} {_KEEPS_ONE}")
        decoded = self.experiment.inference_aac_model
        if self.phase == self.experiment.phases[-1] and is_average(decoded) and not _averages(self.phase):
            logger.warning("%s is just the best epoch, since %s %s", decoded, self.name, _KEEPS_ONE)

    def _for_aac_train(self) -> dict[str, object]:
        """A config with which that command does what this phase does. We do not read it."""
        run = self.run
        return {
            "output_dir": str(self.folder),
            "workdir": self.experiment.workdir,
            "train_set": run.train_sets,
            "valid_set": run.valid_set,
            "pretrained_model": run.start,
            **({"left_out": str(run.workspace.left_out_file)} if run.workspace.left_out else {}),
            "resume": True,
            **run.config.to_conf(),
        }

    @property
    def _config(self) -> dict[str, object]:
        mixups = [f"mixup_{self.experiment.mixup_source}"] if self.phase.with_mixups else []
        return config_record(self.phase.config, [*self.phase.sets, *mixups, self.experiment.valid_set])

    @cached_property
    def _wanted(self) -> TrainingRecord:
        """Raises unless every input is there."""
        run, config, workspace = self.run, self.phase.config, self.experiment.workspace
        if set(self.phase.sets) & workspace.bad_shares.keys():
            require_current_left_out(self.experiment)
        examples = [*run.train_examples, *run.valid_examples]
        if embeddings := workspace.embeddings([*run.train_sets, run.valid_set]):
            embeddings.require()
        inputs = {
            "encoder": encoder_id(workspace.encoder.card),
            "embedder": workspace.embedder.key if workspace.embedder else None,
            "fusion": code_digest(FUSIONS, config.fusion) if config.fusion else None,
            "postencoder": code_digest(POSTENCODERS, config.postencoder),
            "decoder": code_digest(DECODERS, config.decoder),
            **{f"loss term {term.name}": code_digest(LOSSES, term.name) for term in config.loss_terms},
            **{f"augmentation {name}": code_digest(AUGMENTATIONS, name) for name in config.augmentations},
            "tokenizer": file_digest(workspace.tokenizer.file),
            "data": digest([(example.id, example.digest, example.captions) for example in examples]),
        }
        if workspace.decoder and "pretrained" in config.decoder_conf:
            inputs["pretrained decoder"] = digest(workspace.decoder.key, workspace.decoder.record)
        if parts := config.init_params:
            inputs["init_param"] = digest([(model_digest(p.model), p.source, p.target, p.excluded) for p in parts])
        if isinstance(start := self.phase.start, Phase):
            Training(self.experiment, start).check_config()
            if (summary := read_summary(start.folder)) is None:
                raise AacError(f"{start.folder}: has not finished. Run stage {8 if start.start is None else 9} first")
            inputs["start"] = model_digest(str(run.start_weights)) if config.trainer.start_from else summary.digest
        elif run.start_weights:
            inputs["--pretrained_model"] = model_digest(run.start_weights)
        return TrainingRecord(self._config, inputs)

    def _outdated_start(self) -> str | None:
        """Its digest, if the phase before has since been trained further."""
        wanted, recorded = self._wanted.inputs.get("start"), read_record(self.folder)
        if recorded is None or recorded.config["start_from"] != self.phase.config.trainer.start_from:
            return None
        start = recorded.inputs.get("start")
        return start if start and wanted and start != wanted else None

    def _refuse_changes(self, recorded: TrainingRecord, wanted: TrainingRecord) -> None:
        epochs = [int(path.stem.removesuffix("epoch")) for path in self.folder.glob("[0-9]*epoch.pth")]
        if not (found := changes(recorded, wanted, max(epochs, default=0))):
            return
        way_out = "Give a new --tag to train beside it"
        if self.experiment.finetune_tag and self.name != "reward":
            way_out = "Give that tag's settings with --finetune_tag, or drop that option to train beside it"
        elif isinstance(start := self.phase.start, Phase):
            shared = "pre-training" if start.name == "pretrain" else "fine-tuning"
            way_out += f", with --{start.name}_tag {start.folder.parent.name} to start from the same {shared}"
        elif self.experiment.pretrain_tag:
            way_out = "Give that tag's settings with --pretrain_tag, or drop that option to pre-train beside it"
        raise AacError(
            f"{self.folder}: was trained with other settings: {'; '.join(found)}. {way_out}; or delete that folder. "
            "Only more epochs resume a run"
        )
