"""What the LLM is asked."""

import re

from espnet2_aac.errors import AacError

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
