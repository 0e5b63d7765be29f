"""The files that make a training folder a model of its own, whatever becomes of the dumps and downloads.

`summary.json`, the last file that a training run writes.

`settings.json`: what a phase of training was started with, and how other settings differ from that.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path, PurePath
from typing import Any

from espnet2_aac.cache.keys import names_local_path
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.config import Conf, flatten
from espnet2_aac.config.trainer import RESUMABLE_KEYS
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import copy_file, write_bytes
from espnet2_aac.data.datadir import read_notes
from espnet2_aac.dumps.workspace import Workspace
from espnet2_aac.errors import AacError, closest
from espnet2_aac.mixup.directory import is_mixup_dir
from espnet2_aac.model_io.card import CARD_FILE, ENCODER_FILE, TOKENIZER_FILE, ModelCard, PhaseCard
from espnet2_aac.train.run import TrainingRun

CHECKPOINT_FILE = "checkpoint.pth"
SUMMARY_FILE = "summary.json"
AVERAGES = "*.*.ave*.pth"


def best_checkpoint(criterion: Sequence[str]) -> str:
    """ESPnet's name for the link to the best epoch."""
    return f"{criterion[0]}.{criterion[1]}.best.pth"


def is_average(checkpoint: str) -> bool:
    """ESPnet's names are like `valid.acc.ave.pth` and `valid.acc.ave_5best.pth`."""
    return PurePath(checkpoint).match(AVERAGES)


@dataclass(frozen=True)
class Summary:
    max_epoch: int
    best_epoch: int
    digest: str  # of the best epoch's file
    history: list[dict[str, float]]  # for each epoch, such as {"valid.acc": 0.4}

    def save(self, folder: Path) -> None:
        formats.save("training", folder / SUMMARY_FILE, asdict(self))


def read_summary(folder: Path) -> Summary | None:
    """None unless the run has finished."""
    stored = formats.load_if_whole("training", folder / SUMMARY_FILE)
    return Summary(**stored) if stored and stored.keys() == {field.name for field in fields(Summary)} else None


MODEL_FILES = (CARD_FILE, ENCODER_FILE, TOKENIZER_FILE)


def model_files(folder: Path) -> Stamp:
    """It only guards their bytes. The run's own record says what they were made from."""
    return Stamp(folder, "model_files", "", MODEL_FILES)


def write_model_files(run: TrainingRun, devices: int) -> None:
    workspace, start = run.workspace, run.start_model and run.start_model.card
    mixed = [name for name in run.train_sets if is_mixup_dir(workspace.data(name))]
    phase = PhaseCard(
        name=run.phase or ("finetune" if start else "pretrain"),
        settings=without_paths(run.config.to_conf()),
        sets=tuple(name for name in run.train_sets if name not in mixed),
        mixups=len(workspace.all_captions(mixed)),
        updates=run.plan(devices).updates * run.config.trainer.max_epoch,
        devices=devices,
        notes=tuple(note for name in (*run.train_sets, run.valid_set) for note in notes_on(workspace, name)),
    )
    card = ModelCard(
        workspace.architecture,
        workspace.encoder.card,
        workspace.embedder.card if workspace.embedder else None,
        weights=best_checkpoint(run.config.trainer.best_model_criterion[0]),
        history=(*(start.history if start else ()), phase),
        departures=start.departures if start else (),
    )
    (stamp := model_files(run.folder)).clear()
    write_bytes(run.folder / ENCODER_FILE, workspace.encoder.weights())
    copy_file(workspace.tokenizer.file, run.folder / TOKENIZER_FILE)
    card.save(run.folder)
    stamp.write()


def notes_on(workspace: Workspace, name: str) -> list[str]:
    """What results that rest on this set must state."""
    notes = read_notes(workspace.data(name))
    if left_out := workspace.left_out.get(name):
        counts = f"{len(left_out):,} of the {len(workspace.clips(name)):,} clips of {name}"
        notes.append(f"{counts} could not be used, and were left out of pre-training (see left_out.tsv).")
    return notes


def without_paths(value: Any) -> Any:
    """A local path keeps only its last part, since a card is packed with its model."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    is_path = isinstance(value, str) and names_local_path(value.partition(":")[0])  # also in init_param
    return Path(value).name if is_path or names_local_path(value) else value


_FILE = "settings.json"
# These are compared by what they load, so that a checkpoint can be moved.
_NOT_RECORDED = {*RESUMABLE_KEYS, "encoder_conf", "tokenizer", "init_param"} - {"max_epoch"}


@dataclass(frozen=True)
class TrainingRecord:
    config: Conf  # flat
    inputs: dict[str, str | None]  # digests

    def save(self, folder: Path) -> None:
        formats.save("training", folder / _FILE, asdict(self))


def config_record(config: TrainConfig, sets: Sequence[str]) -> Conf:
    return flatten({key: value for key, value in config.to_conf().items() if key not in _NOT_RECORDED} | {"sets": sets})


def read_record(folder: Path) -> TrainingRecord | None:
    """None until an epoch has finished, since before that there is nothing to lose."""
    path = folder / _FILE
    if not path.exists() or not any((folder / name).exists() for name in (CHECKPOINT_FILE, SUMMARY_FILE)):
        return None
    try:
        stored = formats.load("training", path)
    except formats.Damaged as error:
        raise AacError(f"{error}. Delete it, and the present settings count as that run's") from error
    if "inputs" not in stored:  # version 1 had both in one table, with "the " before the name of an input
        inputs = {key.removeprefix("the "): stored.pop(key) for key in list(stored) if key.startswith("the ")}
        stored = {"config": stored, "inputs": inputs}
    # A key that a later release added had its default.
    defaults = {key: value for key, value in config_record(TrainConfig(), []).items() if "." not in key}
    return TrainingRecord(defaults | stored["config"], stored["inputs"])


def changes(recorded: TrainingRecord, wanted: TrainingRecord, finished_epochs: int) -> list[str]:
    """In words. Any number of epochs from those that are finished is no change."""
    old, new = recorded.config, wanted.config
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    found = [_change(key, old, new) for key in keys if key != "max_epoch" or new[key] < finished_epochs]
    inputs = recorded.inputs | wanted.inputs
    return found + [f"the {key} has changed" for key in inputs if recorded.inputs.get(key) != wanted.inputs.get(key)]


def _change(key: str, old: Conf, new: Conf) -> str:
    if key in old:
        return f"{key} was {old[key]} and is now {new.get(key, 'not set')}"
    # It may be a slip of the pen: a component's own keys are checked only later, when it is built.
    group, _, name = key.rpartition(".")
    siblings = [other.rpartition(".")[2] for other in old if other.rpartition(".")[0] == group]
    return f"{key} is a new key{closest(name, siblings)}"
