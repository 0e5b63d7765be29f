"""How an LLM is asked for mix-ups."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from espnet2_aac.validation import settings


@settings
class LlmSettings:
    """How mix-up captions are asked for."""

    model: str
    prompt: str = "Generate a mix of the following two audio captions, and keep the generation under 25 words:"
    temperature: float | None = None  # None: not sent, as reasoning models need
    max_tokens: PositiveInt = 2048  # leaves room for thinking
    concurrency: Annotated[int, Field(ge=1, le=1000)] = 8
    max_rejected_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    timeout: PositiveFloat = 120.0  # seconds, for one request
    patience: PositiveFloat = 900.0  # seconds without any reply, after which the run stops
