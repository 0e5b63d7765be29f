"""A decoding config."""

from dataclasses import asdict, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from espnet2_aac.config.validation import build, require, settings
from espnet2_aac.errors import AacError, closest

type Precision = Literal["fp32", "bf16", "int8"]

FLUENCY_DETECTOR = "echecker_clotho_audiocaps_base"
PAPER_WEIGHTS = {"decoder": 0.3, "encoder": 0.7, "consensus": 0.0}
_OF_ONE_CALL = ("method", "seed", "fluency", "rerank_conf")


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


def _over_the_papers(weights: dict[str, float]) -> dict[str, float]:
    weights = PAPER_WEIGHTS | weights
    require(max(weights.values()) > 0, "one weight must be above 0")
    return weights


@settings
class InferenceConfig:
    """A decoding YAML file. Beam search is neither reranked nor filtered."""

    method: Literal["sample", "beam"] = "sample"
    sample_conf: SampleConf = SampleConf()
    beam_conf: BeamConf = BeamConf()
    # A weight for each scorer, by its name.
    rerank_conf: Annotated[dict[str, NonNegativeFloat], AfterValidator(_over_the_papers)] = field(
        default_factory=PAPER_WEIGHTS.copy
    )
    scorers_conf: dict[str, dict[str, Any]] = field(default_factory=dict)
    tune_rerank: bool = False  # choose the weights that are above 0 on the validation set
    embedder: str | None = None  # instead of the one that the model names
    fluency: bool = True
    fluency_detector: str = FLUENCY_DETECTOR
    seed: NonNegativeInt = 0
    batch_size: PositiveInt | None = None  # clips decoded together; None: what suits the device
    precision: Precision = "fp32"

    def __post_init__(self) -> None:
        for name in self.scorers_conf:
            require(name in self.rerank_conf, f"scorers_conf: {name!r} has no weight in rerank_conf")

    def for_one_call(self, options: dict[str, Any]) -> "InferenceConfig":
        """`options` are the keys of `_OF_ONE_CALL`, and those of the method's own settings."""
        where, own = "the decoding options", {key: options[key] for key in _OF_ONE_CALL if key in options}
        if isinstance(own.get("rerank_conf"), dict):
            own["rerank_conf"] = self.rerank_conf | own["rerank_conf"]
        config = build(InferenceConfig, asdict(self) | own, where)
        search = asdict(config.search_conf)
        for key in options.keys() - own.keys() - search.keys():
            known = [*_OF_ONE_CALL, *search]
            raise AacError(
                f"{key!r} is no option of the method {config.method}{closest(key, known)}: {', '.join(known)}"
            )
        search |= {key: options[key] for key in search if key in options}
        return build(InferenceConfig, asdict(config) | {f"{config.method}_conf": search}, where)

    def clips_at_once(self, device: str) -> int:
        return self.batch_size or (4 if device == "cpu" else 32)

    @property
    def search_conf(self) -> SampleConf | BeamConf:
        return self.sample_conf if self.method == "sample" else self.beam_conf

    @property
    def scorers(self) -> list[str]:
        """Those that are computed: the ones with a weight, and two that cost nothing."""
        if self.method == "beam":
            return ["decoder"]
        return [name for name, weight in self.rerank_conf.items() if weight or name in ("decoder", "consensus")]

    @property
    def uses_embedder(self) -> bool:
        return "encoder" in self.scorers

    @property
    def uses_detector(self) -> bool:
        return self.method == "sample" and self.fluency
