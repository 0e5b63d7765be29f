"""Builds the optimiser and the paper's learning-rate schedule, and refuses settings that would not take effect."""

import io
from contextlib import redirect_stderr
from typing import Any

import torch
from espnet2.schedulers.abs_scheduler import AbsBatchStepScheduler, AbsValEpochStepScheduler
from pydantic import NonNegativeInt
from torch import nn
from torch.optim import Optimizer

from espnet2_aac.config.trainer import TrainerOptions, learning_rate_factor
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.config.validation import check_arguments
from espnet2_aac.errors import AacError, first_line

with redirect_stderr(io.StringIO()):  # it prints a remark on Flash Attention, which we do not use
    from espnet2.tasks.abs_task import optim_classes, scheduler_classes

# PyTorch and ESPnet report a bad setting with any of these.
_BAD_SETTING = (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)


class WarmupLinearDecay(AbsBatchStepScheduler):
    """Raises the learning rate linearly for `warmup_steps` updates, then lowers it linearly to zero.

    A checkpoint holds only the number of updates done. The run's length is set at each start, so that `max_epoch`
    can be raised when resuming.
    """

    def __init__(self, optimizer: Optimizer, warmup_steps: NonNegativeInt = 1000) -> None:
        self._optimizer, self._warmup = optimizer, warmup_steps
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        self._done = self._total = 0

    def set_total(self, updates: int) -> None:
        """Set the number of updates after which the learning rate is zero."""
        self._total = updates
        self._set_learning_rates()

    def step(self, epoch: int | None = None) -> None:
        """Count one update, and set the learning rate for the next."""
        self._done += 1
        self._set_learning_rates()

    def state_dict(self) -> dict[str, int]:
        """Return the number of updates done, for a checkpoint."""
        return {"updates": self._done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Go on from a checkpoint's number of updates."""
        self._done = state["updates"]
        self._set_learning_rates()

    def _set_learning_rates(self) -> None:
        """Set each parameter group's learning rate to the schedule's value for the next update."""
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * learning_rate_factor(self._done, self._warmup, self._total)


scheduler_classes["warmuplineardecay"] = WarmupLinearDecay  # ESPnet has no hook for another scheduler


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Split the trainable parameters into two groups: matrices with weight decay, and biases and norms without."""
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            (exempt if parameter.ndim < 2 or "bias" in name else decayed).append(parameter)
    return [{"params": decayed}, {"params": exempt, "weight_decay": 0.0}]


def build_optimizer(config: TrainConfig, model: nn.Module) -> Optimizer:
    """Build the config's optimiser for `model`, after trying it and the scheduler on a toy layer.

    Raises:
        AacError: If a setting of either is unknown, would crash the run, or would be ignored.
    """
    options = config.trainer
    for kind, classes in ("optim", optim_classes), ("scheduler", scheduler_classes):
        name, conf = getattr(options, kind), getattr(options, f"{kind}_conf")
        if name in classes:
            check_arguments(classes[name], conf, f"{kind}_conf", given=1)
        elif name is not None:
            raise AacError(f"unknown {kind} {name!r}. Known: {', '.join(classes)}")
        elif conf:
            raise AacError("scheduler_conf is set, but there is no scheduler")
    conf = options.optim_conf
    if options.optim == "adamw" and not conf.get("foreach"):
        conf = {"fused": True} | conf
    try:
        with torch.random.fork_rng(devices=[]):
            layer = nn.Linear(1, 1)
        trial = optim_classes[options.optim](parameter_groups(layer), **conf)
        layer(torch.ones(1)).backward()
        trial.step()
    except _BAD_SETTING as error:
        raise AacError(f"optim_conf of {options.optim}: {first_line(error)}") from error
    if options.scheduler is not None:
        _check_scheduler(scheduler_classes[options.scheduler], options, trial)
    return optim_classes[options.optim](parameter_groups(model), **conf)


def _check_scheduler(scheduler_class: type, options: TrainerOptions, trial: Optimizer) -> None:
    """Refuse a scheduler that cannot be built, overrides `optim_conf`, or reads its criterion the wrong way round."""
    where, before = f"scheduler_conf of {options.scheduler}", dict(trial.param_groups[0])
    try:
        scheduler = scheduler_class(trial, **options.scheduler_conf)
    except _BAD_SETTING as error:
        raise AacError(f"{where}: {first_line(error)}") from error
    for key in options.optim_conf.keys() & {"betas", "momentum"}:
        if trial.param_groups[0][key] != before[key]:
            raise AacError(f"{where}: it overrides {key} in optim_conf. Set cycle_momentum: false, or drop {key}")
    # These schedulers name a rate themselves. The last one jumps to that of optim_conf after its last knot.
    knots = getattr(scheduler, "warmup_lr_list", [before["lr"]])
    rate = options.scheduler_conf.get("max_lr", getattr(scheduler, "max_lr", knots[-1]))
    if rate != before["lr"]:
        raise AacError(f"{where}: its rate {rate} replaces lr {before['lr']} in optim_conf. Give both the same value")
    statistic = options.val_scheduler_criterion[1]
    mode = "min" if statistic.startswith("loss") else "max"
    if isinstance(scheduler, AbsValEpochStepScheduler) and scheduler.mode != mode:
        raise AacError(f"{where}: val_scheduler_criterion is {statistic}, which needs mode: {mode}")
