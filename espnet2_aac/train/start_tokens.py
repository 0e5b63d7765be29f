"""A start token of its own for a corpus that words its captions otherwise.

It is one of the vocabulary's tokens that no caption uses. So the model keeps its shape, any decoder takes it, and
decoding, which starts with the usual token, speaks like the other sets.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from espnet2_aac.errors import AacError, closest

if TYPE_CHECKING:
    from espnet2_aac.store.tokenizer import CaptionTokenizer


def check_own_start(names: Collection[str], sets: Collection[str]) -> None:
    for name in names:
        if name not in sets:
            raise AacError(
                f"own_start_token: {name!r} is not trained on{closest(name, sets)}. These are: {', '.join(sets)}"
            )


def start_tokens(names: Sequence[str], tokenizer: "CaptionTokenizer", captions: Iterable[str]) -> dict[str, int]:
    used = {tokenizer.eos_id, tokenizer.pad_id}.union(*map(tokenizer.encode, captions))
    free = [token for token in reversed(range(tokenizer.vocab_size)) if token not in used]
    if len(free) < len(names):
        raise AacError(f"own_start_token: the tokenizer has only {len(free)} tokens that no caption uses")
    return dict(zip(names, free, strict=False))
