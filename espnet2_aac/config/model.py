"""The sizes of the model."""

from dataclasses import asdict, field
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from espnet2_aac.config.validation import build, require, settings

RELEASED_MODEL = "slseanwu/beats-conformer-bart-audio-captioner"
RELEASE_FILES = ("config.json", "pytorch_model.bin")
NO_AUDIO = 0  # as the sample rate of a model that was trained on a user's own features
STREAMS = "streams"  # the encoder that is several
_STREAMS_NAMES = (STREAMS, "espnet2_aac.encoders.streams:streams")


@settings
class ModelConf:
    width: PositiveInt = 768
    downsample_stride: PositiveInt = 3
    downsample_kernel: PositiveInt | None = None  # the stride plus one
    max_steps: PositiveInt = 512  # memory positions; 30.9 s of BEATs features
    embedding_hidden_size: PositiveInt = 3072

    @property
    def kernel(self) -> int:
        return self.downsample_stride + 1 if self.downsample_kernel is None else self.downsample_kernel

    @property
    def max_tokens(self) -> int:
        """The most encoder tokens that still give `max_steps` steps."""
        return self.max_steps * self.downsample_stride + self.kernel - 1

    def steps(self, tokens: Any) -> Any:
        """That the downsampler makes of a count of tokens, or of a tensor of counts."""
        return (tokens - self.kernel) // self.downsample_stride + 1


@settings
class Stream:
    encoder: str
    encoder_conf: dict[str, Any] = field(default_factory=dict)


@settings
class _StreamsConf:
    streams: tuple[Stream, ...]

    def __post_init__(self) -> None:
        require(len(self.streams) > 1, "streams must list at least two encoders")
        for name in (stream.encoder for stream in self.streams):
            require(name.lower() not in (*_STREAMS_NAMES, "extracted"), f"a stream's encoder cannot be {name!r}")


def streams_of(encoder: str, conf: dict[str, Any]) -> tuple[Stream, ...]:
    """The encoders that do the work: those that `streams` lists, or else this one."""
    if encoder.lower() not in _STREAMS_NAMES:
        return (Stream(encoder, conf),)
    return build(_StreamsConf, conf, f"encoder_conf of {STREAMS!r}").streams


@settings
class Fusion:
    name: str
    conf: dict[str, Any]
    sizes: tuple[PositiveInt, ...]  # of the encoders' layers, which lie side by side in a token


@settings
class BartConf:
    layers: PositiveInt = 6
    heads: PositiveInt = 16
    ffn_size: PositiveInt = 3072
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    max_tokens: PositiveInt = 128


def full_decoder_conf(name: str, conf: dict[str, Any], where: str) -> dict[str, Any]:
    """BART's with its defaults written out, as they are stored. A plug-in's is checked when it is built."""
    if name.lower() != "bart":
        return conf
    start = {key: value for key, value in conf.items() if key == "pretrained" and value}
    sizes = {key: value for key, value in conf.items() if key != "pretrained"}
    return asdict(build(BartConf, sizes, f"{where}: decoder_conf")) | start


@settings
class Vocabulary:
    size: int
    eos_id: int  # also starts the decoder's input
    pad_id: int


@settings
class Architecture:
    """All that `CaptionModel` is built from."""

    feature_size: PositiveInt = 768
    embedding_size: PositiveInt | None = 768  # None: no embedding head
    vocab_size: PositiveInt = 50265
    eos_id: NonNegativeInt = 2
    pad_id: NonNegativeInt = 1
    model_conf: ModelConf = ModelConf()
    postencoder: str = "conformer"
    postencoder_conf: dict[str, Any] = field(default_factory=dict)
    decoder: str = "bart"
    decoder_conf: dict[str, Any] = field(default_factory=dict)
    fusion: Fusion | None = None  # None: the paper's downsampler

    def __post_init__(self) -> None:
        require(not self.fusion or sum(self.fusion.sizes) == self.feature_size, "the fusion's sizes do not add up")
        require(max(self.eos_id, self.pad_id) < self.vocab_size, "eos_id and pad_id must be below vocab_size")
        if self.decoder.lower() == "bart":
            width, heads = self.model_conf.width, full_decoder_conf("bart", self.decoder_conf, "the model")["heads"]
            require(width % heads == 0, f"the width {width} is no multiple of the decoder's {heads} heads")

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.vocab_size, self.eos_id, self.pad_id)
