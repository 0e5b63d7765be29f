"""Every setting of the model, of training and of decoding. The defaults are the published system's."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from espnet2_aac.config import Conf, build, check_value, read_config, require
from espnet2_aac.errors import AacError, closest

RELEASED_MODEL = "slseanwu/beats-conformer-bart-audio-captioner"
RELEASE_FILES = ("config.json", "pytorch_model.bin")
FLUENCY_DETECTOR = "echecker_clotho_audiocaps_base"
PAPER_MIXUPS = 50_000


def _require_positive(settings: object, *names: str) -> None:
    for name in names:
        require(getattr(settings, name) > 0, f"{name} must be above 0")


@dataclass(frozen=True)
class ModelConf:
    width: int = 768
    downsample_stride: int = 3
    downsample_kernel: int | None = None  # the stride plus one
    max_steps: int = 512  # memory positions; 30.9 s of BEATs features
    embedding_hidden_size: int = 3072

    def __post_init__(self) -> None:
        _require_positive(self, "width", "downsample_stride", "kernel", "max_steps", "embedding_hidden_size")

    @property
    def kernel(self) -> int:
        return self.downsample_stride + 1 if self.downsample_kernel is None else self.downsample_kernel

    @property
    def max_tokens(self) -> int:
        """The most encoder tokens that still give `max_steps` steps."""
        return self.max_steps * self.downsample_stride + self.kernel - 1


@dataclass(frozen=True)
class DecoderConf:
    layers: int = 6
    heads: int = 16
    ffn_size: int = 3072
    dropout: float = 0.1
    max_tokens: int = 128

    def __post_init__(self) -> None:
        _require_positive(self, "layers", "heads", "ffn_size", "max_tokens")
        require(0 <= self.dropout < 1, "dropout must be from 0 to below 1")


@dataclass(frozen=True)
class Architecture:
    """All that `build_model` needs."""

    feature_size: int = 768
    embedding_size: int | None = 768  # None: no embedding head
    vocab_size: int = 50265
    eos_id: int = 2  # also starts the decoder's input
    pad_id: int = 1
    model_conf: ModelConf = ModelConf()
    postencoder: str = "conformer"
    postencoder_conf: dict[str, Any] = field(default_factory=dict)
    decoder_conf: DecoderConf = DecoderConf()

    def __post_init__(self) -> None:
        width, heads = self.model_conf.width, self.decoder_conf.heads
        require(width % heads == 0, f"the width {width} is no multiple of the decoder's {heads} heads")


@dataclass(frozen=True)
class LossConf:
    label_smoothing: float = 0.1
    infonce_weight: float = 1.0
    infonce_temperature: float = 0.5

    def __post_init__(self) -> None:
        require(0 <= self.label_smoothing < 1, "label_smoothing must be from 0 to below 1")
        require(self.infonce_weight > 0, "infonce_weight must be above 0; 'embedder: none' drops that loss")
        _require_positive(self, "infonce_temperature")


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
_STATISTICS = ("acc", "loss", "loss_ce", "loss_infonce")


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
    model_conf: ModelConf = ModelConf()
    decoder_conf: DecoderConf = DecoderConf()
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
        if trainer["batch_size"] < 2:
            raise AacError(f"{where}: batch_size must be at least 2, for BatchNorm and InfoNCE")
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
    """ESPnet checks neither the types in a config file nor the names of statistics, so we do."""
    default = defaults[key]
    value = conf.get(key, default)
    if isinstance(default, dict):
        component = key.removesuffix("_conf")
        same_component = conf.get(component, defaults[component]) == defaults[component]
        return (default if same_component else {}) | check_value(dict, conf.get(key) or {}, where)
    if isinstance(default, list):
        value = value if isinstance(value, list) else [value]
        value = [item.split(",") if isinstance(item, str) and "," in item else item for item in value]
        if key.endswith("_criterion"):
            _check_criteria(value if key == "best_model_criterion" else [value], where)
        return value
    if default is None or key in _OPTIONAL_TYPES:
        return check_value(_OPTIONAL_TYPES.get(key, str) | None, value, where)
    value = check_value(type(default), value, where)
    if key in ("max_epoch", "accum_grad", "grad_clip") and value <= 0:
        raise AacError(f"{where} must be above 0")
    return value


def _check_criteria(criteria: list[Any], where: str) -> None:
    valid = [[phase, name] for phase in ("train", "valid") for name in _STATISTICS]
    valid += [[*pair, mode] for pair in valid for mode in ("min", "max")]
    if not criteria or any(criterion not in valid for criterion in criteria):
        raise AacError(
            f"{where}: expected train or valid, one of {', '.join(_STATISTICS)}, and min or max, not {criteria}"
        )


@dataclass(frozen=True)
class SampleConf:
    """Lengths count the start token."""

    candidates: int = 50
    temperature: float = 0.5
    top_k: int = 50
    top_p: float = 0.95
    min_length: int = 5
    max_length: int = 30
    no_repeat_ngram: int = 3  # 0 bans nothing

    def __post_init__(self) -> None:
        _require_positive(self, "candidates", "temperature", "top_k")
        require(0 < self.top_p <= 1, "top_p must be above 0 and at most 1")
        _check_lengths(self)


@dataclass(frozen=True)
class BeamConf:
    beams: int = 4
    length_penalty: float = 1.0
    min_length: int = 5
    max_length: int = 100
    no_repeat_ngram: int = 3

    def __post_init__(self) -> None:
        _require_positive(self, "beams")
        _check_lengths(self)


def _check_lengths(conf: SampleConf | BeamConf) -> None:
    require(conf.max_length > max(conf.min_length, 2), "max_length must be above min_length and above 2")
    require(conf.no_repeat_ngram >= 0, "no_repeat_ngram may not be below 0")


@dataclass(frozen=True)
class RerankWeights:
    decoder: float = 0.3
    encoder: float = 0.7
    consensus: float = 0.0

    def __post_init__(self) -> None:
        weights = asdict(self).values()
        require(min(weights) >= 0 and max(weights) > 0, "no weight may be below 0, and one must be above")


@dataclass(frozen=True)
class InferenceConfig:
    """A decoding YAML file. Beam search is neither reranked nor filtered."""

    method: Literal["sample", "beam"] = "sample"
    sample_conf: SampleConf = SampleConf()
    beam_conf: BeamConf = BeamConf()
    rerank_conf: RerankWeights = RerankWeights()
    tune_rerank: bool = False  # choose the weights that are above 0 on the validation set
    embedder: str | None = None  # instead of the one that the model names
    fluency: bool = True
    fluency_detector: str = FLUENCY_DETECTOR
    seed: int = 0
    batch_size: int = 4  # clips decoded together

    def __post_init__(self) -> None:
        _require_positive(self, "batch_size")
        require(self.seed >= 0, "seed may not be below 0")

    @property
    def search_conf(self) -> SampleConf | BeamConf:
        return self.sample_conf if self.method == "sample" else self.beam_conf

    @property
    def uses_embedder(self) -> bool:
        return self.method == "sample" and self.rerank_conf.encoder > 0

    @property
    def uses_detector(self) -> bool:
        return self.method == "sample" and self.fluency


@dataclass(frozen=True)
class LlmSettings:
    """How mix-up captions are asked for."""

    model: str
    prompt: str = "Generate a mix of the following two audio captions, and keep the generation under 25 words:"
    temperature: float | None = None  # None: not sent, as reasoning models need
    max_tokens: int = 2048  # leaves room for thinking
    concurrency: int = 8
    max_rejected_share: float = 0.5
    timeout: float = 120.0  # seconds, for one request
    patience: float = 900.0  # seconds without any reply, after which the run stops

    def __post_init__(self) -> None:
        require(min(self.max_tokens, self.timeout, self.patience) > 0, "limits and times must be above 0")
        require(1 <= self.concurrency <= 1000, "concurrency must be from 1 to 1000")
        require(0 <= self.max_rejected_share <= 1, "max_rejected_share must be from 0 to 1")
