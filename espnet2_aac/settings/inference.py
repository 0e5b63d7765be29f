"""A decoding config."""

from dataclasses import asdict
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from espnet2_aac.validation import require, settings

FLUENCY_DETECTOR = "echecker_clotho_audiocaps_base"


@settings
class SampleConf:
    """Lengths count the start token."""

    candidates: PositiveInt = 50
    temperature: PositiveFloat = 0.5
    top_k: PositiveInt = 50
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.95
    min_length: int = 5
    max_length: int = 30
    no_repeat_ngram: NonNegativeInt = 3  # 0 bans nothing

    def __post_init__(self) -> None:
        _check_lengths(self)


@settings
class BeamConf:
    beams: PositiveInt = 4
    length_penalty: float = 1.0
    min_length: int = 5
    max_length: int = 100
    no_repeat_ngram: NonNegativeInt = 3

    def __post_init__(self) -> None:
        _check_lengths(self)


def _check_lengths(conf: SampleConf | BeamConf) -> None:
    require(conf.max_length > max(conf.min_length, 2), "max_length must be above min_length and above 2")


@settings
class RerankWeights:
    decoder: float = 0.3
    encoder: float = 0.7
    consensus: float = 0.0

    def __post_init__(self) -> None:
        weights = asdict(self).values()
        require(min(weights) >= 0 and max(weights) > 0, "no weight may be below 0, and one must be above")


@settings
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
    seed: NonNegativeInt = 0
    batch_size: PositiveInt = 4  # clips decoded together

    @property
    def search_conf(self) -> SampleConf | BeamConf:
        return self.sample_conf if self.method == "sample" else self.beam_conf

    @property
    def uses_embedder(self) -> bool:
        return self.method == "sample" and self.rerank_conf.encoder > 0

    @property
    def uses_detector(self) -> bool:
        return self.method == "sample" and self.fluency
