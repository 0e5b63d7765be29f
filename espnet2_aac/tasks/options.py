"""Our options on ESPnet's parser, and the check of what was parsed."""

import argparse
from pathlib import Path
from typing import Any

from espnet2.train.class_choices import ClassChoices
from espnet2.utils.nested_dict_action import NestedDictAction
from espnet2.utils.types import int_or_none, str2bool, str_or_none

from espnet2_aac.config.trainer import TRAINER_KEYS
from espnet2_aac.config.training import TrainConfig, read_train_conf
from espnet2_aac.dumps.workspace import Workspace
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError
from espnet2_aac.mixup.directory import is_mixup_dir, read_source_set
from espnet2_aac.model import FUSIONS, POSTENCODERS
from espnet2_aac.registry import Registry
from espnet2_aac.text_models import EMBEDDERS
from espnet2_aac.train.run import TrainingRun

# What a run is started with, beside its config. Any other option of ESPnet's would have no effect here.
_RUN_OPTIONS = (
    "config", "print_config", "required", "dry_run", "log_level", "output_dir", "resume", "ngpu", "local_rank",
    "multiprocessing_distributed", "workdir", "train_set", "valid_set", "pretrained_model", "left_out",
)  # fmt: skip


class OpenChoices(ClassChoices):
    """ESPnet's table of classes, opened to entry points and `package.module:Class`."""

    def __init__(self, registry: Registry, default: str | None) -> None:
        super().__init__(registry.kind, {}, default=default)
        self._registry = registry

    def get_class(self, name: str | None) -> type | None:
        return None if name is None else self._registry.get_class(name)

    def add_arguments(self, parser: Any) -> None:
        known = ", ".join(self._registry.table())
        parser.add_argument(f"--{self.name}", type=str_or_none, default=self.default, help=f"{known}, or module:Class")
        parser.add_argument(f"--{self.name}_conf", action=NestedDictAction, default={}, help="Its arguments")


CHOICES = [
    OpenChoices(ENCODERS, TrainConfig.encoder),
    OpenChoices(FUSIONS, TrainConfig.fusion),
    OpenChoices(POSTENCODERS, TrainConfig.postencoder),
    OpenChoices(EMBEDDERS, TrainConfig.embedder),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Audio captioning (see docs/configuration.md)")
    group.add_argument("--workdir", default=".", help="The folder that holds data/ and dump/")
    group.add_argument("--train_set", nargs="+", help="Names of data directories, dumped by stages 3 to 7")
    group.add_argument("--valid_set", help="The name of a data directory")
    group.add_argument("--pretrained_model", type=str_or_none, help="A model to start from, loaded strictly")
    group.add_argument("--start_from", type=str_or_none, help="Its checkpoint, such as valid.acc.ave.pth")
    group.add_argument("--left_out", type=str_or_none, help="Stage 4's list of clips not to train on")
    for choices in CHOICES:
        choices.add_arguments(group)
    defaults = TrainConfig().to_conf()
    types: dict[type, Any] = {bool: str2bool, int: int, str: str, type(None): int_or_none}
    kinds: dict[type, Any] = {dict: {"action": NestedDictAction}, list: {"nargs": "*"}}
    for key in TrainConfig.own_keys():
        if not key.startswith(("encoder", "fusion", "postencoder", "embedder", "init_param")):
            kind = kinds.get(type(defaults[key])) or {"type": types[type(defaults[key])]}
            group.add_argument(f"--{key}", **kind, help="See the docs")
    parser.set_defaults(**defaults, num_att_plot=0, required=["output_dir", "train_set", "valid_set"])
    for action in parser._actions:
        if not _has_effect(action.dest) and action.dest != "help":
            action.help = argparse.SUPPRESS


def _has_effect(key: str) -> bool:
    return key in (*_RUN_OPTIONS, *TrainConfig.own_keys(), *TRAINER_KEYS) or key.startswith("dist_")


def parse_arguments(parser: argparse.ArgumentParser, words: list[str] | None) -> argparse.Namespace:
    """As ESPnet's parser does, but with our reader for the config file, and refusing what would be ignored."""
    untouched = vars(parser.parse_args([]))
    args, _ = argparse.ArgumentParser.parse_known_args(parser, words)
    if args.config is not None:
        conf = read_train_conf(Path(args.config))
        run = {key: conf.pop(key) for key in _RUN_OPTIONS if key in conf}
        parser.set_defaults(**run, **TrainConfig.from_conf(conf, args.config).to_conf())
    args, unknown = argparse.ArgumentParser.parse_known_args(parser, words)
    if unknown:
        raise AacError(f"unknown arguments: {' '.join(unknown)}")
    for key, value in vars(args).items():
        if not _has_effect(key) and value != untouched[key]:
            raise AacError(f"ESPnet's option --{key} has no effect in this task")
    return args


def run_of(args: argparse.Namespace) -> TrainingRun:
    if missing := [f"--{name}" for name in args.required if getattr(args, name) is None]:
        raise AacError(f"these options are required: {', '.join(missing)}")
    root, config, start = Path(args.workdir), config_of(args), args.pretrained_model
    if config.trainer.start_from and not start:
        raise AacError("start_from names a checkpoint of --pretrained_model, which is not given")
    folders = [root / "data" / name for name in args.train_set]
    recorded = list(dict.fromkeys(read_source_set(path) if is_mixup_dir(path) else path.name for path in folders))
    # Stage 3 has judged how many of their clips may be bad.
    tolerant = {name: 1.0 for name in args.train_set if name != args.valid_set}
    workspace = Workspace(root, config, recorded, start or "", tolerant, args.left_out and Path(args.left_out))
    return TrainingRun(Path(args.output_dir), workspace, config, args.train_set, args.valid_set, start)


def config_of(args: argparse.Namespace) -> TrainConfig:
    keys = [*TrainConfig.own_keys(), *TRAINER_KEYS]
    return TrainConfig.from_conf({key: getattr(args, key) for key in keys}, args.config or "the options")
