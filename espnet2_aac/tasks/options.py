"""Parses the options of `aac_train`, and lays them over its config file as a recipe does with `--aac_args`."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from espnet2_aac.config import merge, parse_overrides
from espnet2_aac.config.training import CONFIG_KEYS, TrainConfig, read_train_conf
from espnet2_aac.errors import AacError

# The options that are no keys of a training config, each with its type and help. Those not given have ESPnet's default.
_RUN_OPTIONS: dict[str, tuple[type, str]] = {
    "output_dir": (str, "folder to write the checkpoints to (required)"),
    "workdir": (str, "folder that holds a recipe's data/ and dump/ (default: the current one)"),
    "train_set": (list, "names of the data directories to train on, dumped by stages 3 to 7 (required)"),
    "valid_set": (str, "name of the data directory to validate on (required)"),
    "pretrained_model": (str, "trained model to start from, which must fit the config"),
    "left_out": (str, "file in which stage 4 listed the clips not to train on"),
    "resume": (bool, "continue from the checkpoint in --output_dir, if there is one (default: false)"),
    "dry_run": (bool, "build the model and the optimiser, but do not train (default: false)"),
    "log_level": (str, "least severe kind of ESPnet's log messages to print (default: INFO)"),
    "ngpu": (int, "number of GPUs to train on (default: 0, which uses the CPU)"),
    "local_rank": (int, "index of this process's GPU, if a launcher starts one process for each GPU"),
    "dist_backend": (str, "library through which distributed processes communicate: nccl (default) or gloo"),
    "dist_init_method": (str, "URL at which distributed processes find each other (default: env://)"),
    "dist_world_size": (int, "number of distributed processes, or of machines if --ngpu is above 1"),
    "dist_rank": (int, "index of this process among the --dist_world_size"),
    "dist_master_addr": (str, "address of the machine that runs the first distributed process"),
    "dist_master_port": (int, "port on which the first distributed process listens"),
    "dist_launcher": (str, "read the number of processes and this one's index from this launcher, such as slurm"),
}


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser of `aac_train`. What it parses holds only the options that were given."""
    keys = " ".join(f"--{key}" for key in CONFIG_KEYS)
    parser = argparse.ArgumentParser(
        prog="python -m espnet2_aac.bin.aac_train",
        description="Train a captioning model for one phase, on data that a recipe has dumped.",
        epilog=f"Each key of the config is an option too, as in --max_epoch 5 --optim_conf lr=1e-4. They are: {keys}",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", "-c", help="YAML file with the settings of the model and of training")
    parser.add_argument("--print_config", action="store_true", help="print the full config with its defaults, and exit")
    for name, (kind, text) in _RUN_OPTIONS.items():
        forms: dict[type, Any] = {list: {"nargs": "+"}, bool: {"type": true_or_false}}
        parser.add_argument(f"--{name}", help=text, **forms.get(kind, {"type": kind}))
    for key in CONFIG_KEYS:
        parser.add_argument(f"--{key}", nargs="+", action="append", help=argparse.SUPPRESS)
    return parser


def true_or_false(word: str) -> bool:
    """Read a Boolean option's value, in any of the spellings that ESPnet takes."""
    return TypeAdapter(bool).validate_python(word)


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line of `aac_train`, and raise an `AacError` for any option that it does not have."""
    args, unknown = build_parser().parse_known_args(words)
    if unknown:
        raise AacError(f"unknown arguments: {shlex.join(unknown)}. ESPnet's other options have no effect in this task")
    return args


def read_settings(args: argparse.Namespace) -> tuple[TrainConfig, dict[str, Any]]:
    """Lay the parsed options over the config file, and return the training config and the run's other options.

    Raises:
        AacError: If the file or an option has an unknown key or a bad value.
    """
    given = vars(args)
    conf = read_train_conf(Path(args.config)) if "config" in given else {}
    run_options = {key: conf.pop(key) for key in _RUN_OPTIONS if key in conf}
    run_options |= {key: given[key] for key in _RUN_OPTIONS if key in given}
    words = [word for key in CONFIG_KEYS for values in given.get(key, ()) for word in (f"--{key}", *values)]
    conf = merge(conf, parse_overrides(shlex.join(words), "the options", free_text=["tokenizer"]))
    return TrainConfig.from_conf(conf, given.get("config", "the options")), run_options
