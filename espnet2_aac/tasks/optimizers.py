"""Optimisers and schedulers by ESPnet's names."""

from dataclasses import asdict

import torch
from espnet2.tasks.abs_task import optim_classes, scheduler_classes

from espnet2_aac.errors import AacError
from espnet2_aac.settings.training import TrainConfig
from espnet2_aac.train.optimizer import WarmupLinearDecay, parameter_groups
from espnet2_aac.validation import check_arguments

scheduler_classes["warmuplineardecay"] = WarmupLinearDecay  # ESPnet has no hook for another scheduler


def build_optimizer(config: TrainConfig, model: torch.nn.Module) -> torch.optim.Optimizer:
    """Also checks the scheduler's settings, which ESPnet would meet with a traceback."""
    settings = asdict(config.trainer)
    for kind, table in ("optim", optim_classes), ("scheduler", scheduler_classes):
        if settings[kind] is not None:
            if settings[kind] not in table:
                raise AacError(f"unknown {kind} {settings[kind]!r}. Known: {', '.join(table)}")
            check_arguments(table[settings[kind]], settings[f"{kind}_conf"], f"{kind}_conf", given=1)
    fused = {"fused": True} if settings["optim"] == "adamw" else {}
    try:
        return optim_classes[settings["optim"]](parameter_groups(model), **fused | settings["optim_conf"])
    except (ValueError, TypeError) as error:
        raise AacError(f"optim_conf: {error}") from error
