"""A training config: our keys, and those of ESPnet's trainer."""

import math
from dataclasses import asdict, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from espnet2_aac.config import Conf, read_config
from espnet2_aac.errors import AacError, closest
from espnet2_aac.settings.model import BartConf, ModelConf, full_decoder_conf
from espnet2_aac.settings.trainer import TRAINER_KEYS, TrainerOptions
from espnet2_aac.validation import build, require, settings


@settings
class LossConf:
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.1
    infonce_weight: float = 1.0
    infonce_temperature: PositiveFloat = 0.5

    def __post_init__(self) -> None:
        require(self.infonce_weight > 0, "infonce_weight must be above 0; 'embedder: none' drops that loss")


@settings
class SpecAugConf:
    time_warp_window: NonNegativeInt = 5  # frames; a token grid is not warped
    freq_masks: NonNegativeInt = 2
    freq_mask_ratio: Annotated[float, Field(ge=0, le=1)] = 0.5  # of the bins or bands
    time_masks: NonNegativeInt = 5
    time_mask_ratio: Annotated[float, Field(ge=0, le=1)] = 0.12  # of the clip


@settings
class TrainConfig:
    """A training YAML file. `trainer` holds the keys that are ESPnet's."""

    encoder: str = "beats"
    encoder_conf: dict[str, Any] = field(default_factory=dict)
    freeze_encoder: bool = True
    feats_type: Literal["dumped", "raw"] = "dumped"
    feats_bits: Literal[8, 16, 32] = 16  # of the dumped training features
    postencoder: str = "conformer"
    postencoder_conf: dict[str, Any] = field(default_factory=dict)
    model_conf: ModelConf = field(default_factory=ModelConf)
    decoder: str = "bart"
    decoder_conf: dict[str, Any] = field(default_factory=lambda: asdict(BartConf()))
    tokenizer: str = "facebook/bart-base"
    embedder: str | None = "instructor"
    embedder_conf: dict[str, Any] = field(default_factory=dict)
    loss_conf: LossConf = LossConf()
    specaug: bool = True
    specaug_conf: SpecAugConf = SpecAugConf()
    epoch_clips: PositiveInt | None = None  # None: an epoch visits each clip once
    trainer: TrainerOptions = field(default_factory=TrainerOptions)

    def __post_init__(self) -> None:
        require(self.freeze_encoder or self.feats_type == "raw", "freeze_encoder: false needs --feats_type raw")
        self.trainer.check_criteria(["acc", "loss", "loss_ce", *["loss_infonce"] * (self.embedder is not None)])

    @property
    def component_names(self) -> list[str]:
        return [name for name in (self.encoder, self.postencoder, self.decoder, self.embedder) if name]

    @property
    def max_caption_tokens(self) -> float:
        return self.decoder_conf.get("max_tokens") or math.inf

    @classmethod
    def own_keys(cls) -> list[str]:
        return [f.name for f in fields(cls) if f.name != "trainer"]

    @classmethod
    def from_conf(cls, conf: Conf, where: str) -> Self:
        known = [*cls.own_keys(), *TRAINER_KEYS]
        for key in conf:
            if key not in known:
                raise AacError(f"{where}: unknown key {key!r}{closest(str(key), known)}")
        trainer = TrainerOptions.from_conf({key: conf[key] for key in TRAINER_KEYS if key in conf}, where)
        own = {key: conf[key] for key in cls.own_keys() if key in conf}
        config = build(cls, {"decoder_conf": {}} | own | {"trainer": trainer}, where)
        return replace(config, decoder_conf=full_decoder_conf(config.decoder, config.decoder_conf, where))

    def to_conf(self) -> Conf:
        conf = asdict(self)
        trainer = conf.pop("trainer")
        return conf | trainer


def read_train_conf(path: Path) -> Conf:
    """With the default components named, so that choosing another one drops their `_conf`."""
    names = {kind: getattr(TrainConfig, kind) for kind in ("encoder", "postencoder", "decoder", "embedder")}
    return read_config(path, names | {kind: getattr(TrainerOptions, kind) for kind in ("optim", "scheduler")})
