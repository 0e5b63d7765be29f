"""A decoding config."""

from dataclasses import asdict, dataclass
from typing import Literal

from espnet2_aac.config import require, require_positive

FLUENCY_DETECTOR = "echecker_clotho_audiocaps_base"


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
        require_positive(self, "candidates", "temperature", "top_k")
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
        require_positive(self, "beams")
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
        require_positive(self, "batch_size")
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
