"""The paper's optimisation: no weight decay on biases and norms, a linear warm-up, a linear decay to zero.

Optimisers and schedulers by ESPnet's names.
"""

from dataclasses import asdict
from typing import Any

import torch
from espnet2.schedulers.abs_scheduler import AbsBatchStepScheduler
from espnet2.tasks.abs_task import optim_classes, scheduler_classes
from torch import nn
from torch.optim import Optimizer

from espnet2_aac.config.trainer import learning_rate_factor
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.config.validation import check_arguments
from espnet2_aac.errors import AacError


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            (exempt if parameter.ndim < 2 or "bias" in name else decayed).append(parameter)
    return [{"params": decayed}, {"params": exempt, "weight_decay": 0.0}]


class WarmupLinearDecay(AbsBatchStepScheduler):
    """Stores only how far it has come. Its length is set anew on every start, so `max_epoch` can be raised."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int = 1000) -> None:
        self._optimizer, self._warmup = optimizer, warmup_steps
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        self._done = self._total = 0

    def set_total(self, updates: int) -> None:
        self._total = updates
        self._apply()

    def step(self, epoch: int | None = None) -> None:
        self._done += 1
        self._apply()

    def state_dict(self) -> dict[str, int]:
        return {"updates": self._done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._done = state["updates"]
        self._apply()

    def _apply(self) -> None:
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * learning_rate_factor(self._done, self._warmup, self._total)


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
