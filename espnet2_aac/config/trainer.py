"""Defines the options of ESPnet's trainer that a training config may set, and the paper's learning-rate schedule."""

from dataclasses import field, fields
from importlib.util import find_spec
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from espnet2_aac.config import Conf
from espnet2_aac.config.validation import build, require, settings

CIDER_D = "cider_d"


@settings
class ResumableOptions:
    """Holds the trainer's options that may change when a run is resumed."""

    max_epoch: PositiveInt = 10
    valid_batch_size: PositiveInt | None = None
    num_workers: NonNegativeInt = 4
    log_interval: PositiveInt | None = None
    unused_parameters: bool = False
    detect_anomaly: bool = False
    cudnn_benchmark: bool = False
    cudnn_deterministic: bool = True
    use_tensorboard: bool = True
    use_matplotlib: bool = False
    use_wandb: bool = False
    wandb_project: str | None = None
    wandb_entity: str | None = None
    wandb_name: str | None = None


@settings
class TrainerOptions(ResumableOptions):
    """Holds all options of the trainer. Those that it adds to `ResumableOptions` decide the trained weights."""

    batch_size: Annotated[int, Field(ge=2)] = 32  # BatchNorm and InfoNCE need two clips
    accum_grad: PositiveInt = 2
    optim: str = "adamw"
    optim_conf: dict[str, Any] = field(default_factory=lambda: {"lr": 2e-4, "weight_decay": 1e-3})
    scheduler: str | None = "warmuplineardecay"
    scheduler_conf: dict[str, Any] = field(default_factory=lambda: {"warmup_steps": 1000})
    grad_clip: Annotated[PositiveFloat, Field(allow_inf_nan=True)] = 1.0
    grad_noise: bool = False
    freeze_param: list[str] = field(default_factory=list)
    use_amp: bool = False
    use_tf32: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**32 - 10**6)] = 0  # ESPnet adds the epoch, and numpy takes 32 bits
    best_model_criterion: list[list[str]] = field(default_factory=lambda: [["valid", "acc", "max"]])
    val_scheduler_criterion: list[str] = field(default_factory=lambda: ["valid", "loss"])
    early_stopping_criterion: list[str] = field(default_factory=lambda: ["valid", "acc", "max"])
    patience: NonNegativeInt | None = None
    keep_nbest_models: list[PositiveInt] = field(default_factory=lambda: [1])
    start_from: str | None = None  # not ESPnet's: a checkpoint of the phase before, in place of its best epoch

    def __post_init__(self) -> None:
        """Refuse AMP together with TF32, a `start_from` that is no file name, and wandb if it is not installed."""
        require(not (self.use_amp and self.use_tf32), "use_amp and use_tf32 exclude each other")
        if self.start_from is not None:
            is_file_name = self.start_from.endswith(".pth") and "/" not in self.start_from
            require(is_file_name, "start_from: expected the name of a checkpoint, such as valid.acc.ave.pth")
        require(not self.use_wandb or find_spec("wandb"), "use_wandb needs 'pip install wandb'")

    @classmethod
    def from_conf(cls, conf: Conf, where: str) -> Self:
        """Validate the trainer's keys of a config, and fill in the defaults.

        It also takes the forms of ESPnet's command line: one item for a list, and `valid,acc,max` for a criterion.

        Raises:
            AacError: If a value is bad. The message begins with `where`.
        """
        defaults, conf = cls(), dict(conf)
        for key, value in conf.items():
            if isinstance(getattr(defaults, key), list):
                items = value if isinstance(value, list) else [value]
                conf[key] = [item.split(",") if isinstance(item, str) and "," in item else item for item in items]
        for kind in "optim", "scheduler":
            given = conf.get(f"{kind}_conf") or {}
            same = conf.get(kind, getattr(defaults, kind)) == getattr(defaults, kind) and isinstance(given, dict)
            conf[f"{kind}_conf"] = getattr(defaults, f"{kind}_conf") | given if same else given
        if not all(isinstance(criterion, list | tuple) for criterion in conf.get("best_model_criterion", ())):
            conf["best_model_criterion"] = [conf["best_model_criterion"]]
        return build(cls, conf, where)

    @property
    def scores_captions(self) -> bool:
        """Whether any criterion needs the CIDEr-D of the validation set, which then has to be captioned."""
        criteria = *self.best_model_criterion, self.early_stopping_criterion, self.val_scheduler_criterion
        return any(criterion[1] == CIDER_D for criterion in criteria)

    def check_criteria(self, names: list[str]) -> None:
        """Refuse a criterion that names none of the logged statistics `names`, since ESPnet would ignore it."""
        statistics = [[phase, name] for phase in ("train", "valid") for name in names] + [["valid", CIDER_D]]
        criteria = [[*statistic, mode] for statistic in statistics for mode in ("min", "max")]
        expected = f"expected train or valid, then one of {', '.join(names)} (in validation also {CIDER_D})"
        best = self.best_model_criterion
        require(best and all(one in criteria for one in best), f"best_model_criterion: {expected}, then min or max")
        require(self.early_stopping_criterion in criteria, f"early_stopping_criterion: {expected}, then min or max")
        require(self.val_scheduler_criterion in statistics, f"val_scheduler_criterion: {expected}")


TRAINER_KEYS = [option.name for option in fields(TrainerOptions)]
RESUMABLE_KEYS = [option.name for option in fields(ResumableOptions)]


def usable_warmup(warmup: int, total: int) -> int:
    """Return the number of warm-up updates in a run of `total`: `warmup`, or half the run if that is too short.

    Otherwise the rate would never reach its peak. A run's results state a shortened warm-up among its departures.
    """
    return warmup if warmup < total else total // 2


def learning_rate_factor(done: int, warmup: int, total: int) -> float:
    """Return the share of the peak learning rate for the update after `done` others, out of `total`."""
    warmup = usable_warmup(warmup, total)
    return done / warmup if done < warmup else max(0, total - done) / (total - warmup)
