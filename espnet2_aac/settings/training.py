"""A training config: our keys, and those of ESPnet's trainer."""

from dataclasses import asdict, dataclass, field, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self

from espnet2_aac.config import Conf, build, check_value, read_config, require, require_positive
from espnet2_aac.errors import AacError, closest
from espnet2_aac.settings.model import DecoderConf, ModelConf


@dataclass(frozen=True)
class LossConf:
    label_smoothing: float = 0.1
    infonce_weight: float = 1.0
    infonce_temperature: float = 0.5

    def __post_init__(self) -> None:
        require(0 <= self.label_smoothing < 1, "label_smoothing must be from 0 to below 1")
        require(self.infonce_weight > 0, "infonce_weight must be above 0; 'embedder: none' drops that loss")
        require_positive(self, "infonce_temperature")


@dataclass(frozen=True)
class SpecAugConf:
    time_warp_window: int = 5  # frames; a token grid is not warped
    freq_masks: int = 2
    freq_mask_ratio: float = 0.5  # of the bins or bands
    time_masks: int = 5
    time_mask_ratio: float = 0.12  # of the clip

    def __post_init__(self) -> None:
        require(min(asdict(self).values()) >= 0, "no value may be below 0")
        require(max(self.freq_mask_ratio, self.time_mask_ratio) <= 1, "a ratio may be at most 1")


# The options of ESPnet's trainer that a config may set, with our defaults.
# Those of the first table decide the trained model; those of the second may change on a resume.
TRAINER_OPTIONS: Conf = {
    "batch_size": 32,
    "accum_grad": 2,
    "optim": "adamw",
    "optim_conf": {"lr": 2e-4, "weight_decay": 1e-3},
    "scheduler": "warmuplineardecay",
    "scheduler_conf": {"warmup_steps": 1000},
    "grad_clip": 1.0,
    "grad_noise": False,
    "freeze_param": [],
    "use_amp": False,
    "use_tf32": False,
    "seed": 0,
    "best_model_criterion": [["valid", "acc", "max"]],
    "val_scheduler_criterion": ["valid", "loss"],
    "early_stopping_criterion": ["valid", "acc", "max"],
    "patience": None,
    "keep_nbest_models": [1],
}
RESUMABLE_OPTIONS: Conf = {
    "max_epoch": 10,
    "valid_batch_size": None,
    "num_workers": 4,
    "log_interval": None,
    "unused_parameters": False,
    "detect_anomaly": False,
    "cudnn_benchmark": False,
    "cudnn_deterministic": True,
    "use_tensorboard": True,
    "use_matplotlib": False,
    "use_wandb": False,
    "wandb_project": None,
    "wandb_entity": None,
    "wandb_name": None,
}
_OPTIONAL_TYPES = {"patience": int, "valid_batch_size": int, "log_interval": int, "scheduler": str}


@dataclass(frozen=True)
class TrainConfig:
    """A training YAML file. `trainer` holds the keys that are ESPnet's."""

    encoder: str = "beats"
    encoder_conf: dict[str, Any] = field(default_factory=dict)
    freeze_encoder: bool = True
    feats_type: Literal["dumped", "raw"] = "dumped"
    feats_bits: int = 16  # of the dumped training features: 8, 16 or 32
    postencoder: str = "conformer"
    postencoder_conf: dict[str, Any] = field(default_factory=dict)
    model_conf: ModelConf = field(default_factory=ModelConf)
    decoder_conf: DecoderConf = field(default_factory=DecoderConf)
    tokenizer: str = "facebook/bart-base"
    embedder: str | None = "instructor"
    embedder_conf: dict[str, Any] = field(default_factory=dict)
    loss_conf: LossConf = LossConf()
    specaug: bool = True
    specaug_conf: SpecAugConf = SpecAugConf()
    epoch_clips: int | None = None  # None: an epoch visits each clip once
    trainer: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self.feats_bits in (8, 16, 32), "feats_bits must be 8, 16 or 32")
        require(self.freeze_encoder or self.feats_type == "raw", "freeze_encoder: false needs --feats_type raw")

        if self.trainer:
            _check_trainer(self.trainer, has_infonce=self.embedder is not None)

    @property
    def component_names(self) -> list[str]:
        return [name for name in (self.encoder, self.postencoder, self.embedder) if name]

    @classmethod
    def own_keys(cls) -> list[str]:
        return [f.name for f in fields(cls) if f.name != "trainer"]

    @classmethod
    def from_conf(cls, conf: Conf, where: str) -> Self:
        defaults = TRAINER_OPTIONS | RESUMABLE_OPTIONS
        known = [*cls.own_keys(), *defaults]
        for key in conf:
            if key not in known:
                raise AacError(f"{where}: unknown key {key!r}{closest(str(key), known)}")
        trainer = {key: _trainer_option(key, conf, defaults, f"{where}: {key}") for key in defaults}
        own = {key: conf[key] for key in cls.own_keys() if key in conf}
        return build(cls, own | {"trainer": trainer}, where)

    def to_conf(self) -> Conf:
        conf = asdict(self)
        trainer = conf.pop("trainer")
        return conf | trainer


def read_train_conf(path: Path) -> Conf:
    """With the default components named, so that choosing another one drops their `_conf`."""
    names = {kind: getattr(TrainConfig, kind) for kind in ("encoder", "postencoder", "embedder")}
    return read_config(path, names | {kind: TRAINER_OPTIONS[kind] for kind in ("optim", "scheduler")})


def _trainer_option(key: str, conf: Conf, defaults: Conf, where: str) -> Any:
    """ESPnet does not check the types in a config file, so we do."""
    default = defaults[key]
    value = conf.get(key, default)
    if isinstance(default, dict):
        component = key.removesuffix("_conf")
        same_component = conf.get(component, defaults[component]) == defaults[component]
        return (default if same_component else {}) | check_value(dict, conf.get(key) or {}, where)
    if isinstance(default, list):
        items = value if isinstance(value, list) else [value]
        items = [item.split(",") if isinstance(item, str) and "," in item else item for item in items]
        return [list(item) if isinstance(item, tuple) else item for item in items]
    if default is None or key in _OPTIONAL_TYPES:
        return check_value(_OPTIONAL_TYPES.get(key, str) | None, value, where)
    return check_value(type(default), value, where)


def _check_trainer(options: Conf, has_infonce: bool) -> None:
    """What ESPnet would ignore, or fail on only once training is under way."""
    require(options["batch_size"] >= 2, "batch_size must be at least 2, for BatchNorm and InfoNCE")
    for key in "max_epoch", "accum_grad", "grad_clip", "valid_batch_size", "log_interval":
        require(options[key] is None or options[key] > 0, f"{key} must be above 0")
    require(min(options["seed"], options["num_workers"]) >= 0, "seed and num_workers may not be below 0")
    kept = options["keep_nbest_models"]
    require(all(isinstance(count, int) and count > 0 for count in kept), "keep_nbest_models must be above 0")
    require(not (options["use_amp"] and options["use_tf32"]), "use_amp and use_tf32 exclude each other")
    require(not options["use_wandb"] or find_spec("wandb"), "use_wandb needs 'pip install wandb'")

    names = ["acc", "loss", "loss_ce"] + (["loss_infonce"] if has_infonce else [])
    statistics = [[phase, name] for phase in ("train", "valid") for name in names]
    criteria = [[*statistic, mode] for statistic in statistics for mode in ("min", "max")]
    expected = f"expected train or valid, then one of {', '.join(names)}"
    best = options["best_model_criterion"]
    require(best and all(one in criteria for one in best), f"best_model_criterion: {expected}, then min or max")
    require(options["early_stopping_criterion"] in criteria, f"early_stopping_criterion: {expected}, then min or max")
    require(options["val_scheduler_criterion"] in statistics, f"val_scheduler_criterion: {expected}")
