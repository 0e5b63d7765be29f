"""What the LLM is asked.

How an LLM is asked for mix-ups.
"""

import re
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from espnet2_aac.config.validation import settings
from espnet2_aac.errors import AacError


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


_PLACEHOLDER = re.compile(r"\{caption([12])\}")


def fill_prompt(prompt: str, captions: tuple[str, str]) -> str:
    """The captions take the places of `{caption1}` and `{caption2}`, or else follow the prompt."""
    named = set(_PLACEHOLDER.findall(prompt))
    if not named:
        return "\n".join([prompt.rstrip(), "", *captions])
    if len(named) == 1:
        raise AacError("the prompt must hold both {caption1} and {caption2}, or neither")
    # One pass, so that nothing in a caption is read as a placeholder.
    return _PLACEHOLDER.sub(lambda match: captions[int(match[1]) - 1], prompt)
