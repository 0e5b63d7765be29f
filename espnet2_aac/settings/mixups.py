"""How many mix-ups there are, and how an LLM is asked for them."""

from dataclasses import dataclass

from espnet2_aac.config import require

PAPER_MIXUPS = 50_000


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
