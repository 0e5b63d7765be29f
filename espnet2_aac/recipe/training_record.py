"""`settings.json`: what a phase of training was started with, and how other settings differ from that."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from espnet2_aac.config import Conf, flatten
from espnet2_aac.errors import AacError, closest
from espnet2_aac.fileio import formats
from espnet2_aac.settings.trainer import RESUMABLE_KEYS
from espnet2_aac.settings.training import TrainConfig
from espnet2_aac.train.summary import CHECKPOINT_FILE, SUMMARY_FILE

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
