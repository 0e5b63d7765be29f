"""The sizes of the model."""

from dataclasses import dataclass, field
from typing import Any

from espnet2_aac.config import require, require_positive

RELEASED_MODEL = "slseanwu/beats-conformer-bart-audio-captioner"
RELEASE_FILES = ("config.json", "pytorch_model.bin")


@dataclass(frozen=True)
class ModelConf:
    width: int = 768
    downsample_stride: int = 3
    downsample_kernel: int | None = None  # the stride plus one
    max_steps: int = 512  # memory positions; 30.9 s of BEATs features
    embedding_hidden_size: int = 3072

    def __post_init__(self) -> None:
        require_positive(self, "width", "downsample_stride", "kernel", "max_steps", "embedding_hidden_size")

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
        require_positive(self, "layers", "heads", "ffn_size", "max_tokens")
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
