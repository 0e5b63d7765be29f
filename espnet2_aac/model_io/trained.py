"""A whole captioning model in memory.

What the members of an ensemble must have in common.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from espnet2_aac.data.formats import parse_json
from espnet2_aac.errors import AacError
from espnet2_aac.model_io.card import ModelCard

if TYPE_CHECKING:
    from torch import Tensor, nn

    from espnet2_aac.model.caption_model import CaptionModel
    from espnet2_aac.model_io.tokenizer import CaptionTokenizer


MAX_MEMBERS = 32
_TOKEN_PARTS = ("model", "added_tokens")  # of a tokenizer.json: those that say what an id stands for


@dataclass(frozen=True)
class Member:
    name: str  # as the user gave it
    card: ModelCard
    tokenizer: str | bytes  # its tokenizer.json


def member_names(source: object, count: int) -> list[str]:
    return [str(source)] if count == 1 else [f"{source} (member {number + 1})" for number in range(count)]


def require_fit(members: Sequence[Member]) -> None:
    """Probabilities can be averaged only over the same tokens."""
    if not 0 < len(members) <= MAX_MEMBERS:
        raise AacError(f"an ensemble has from 1 to {MAX_MEMBERS} models, not {len(members)}")
    first, *others = members
    for other in others:
        ours, theirs = (member.card.architecture.vocabulary for member in (first, other))
        if ours.size != theirs.size:
            cause = f"they have {ours.size:,} and {theirs.size:,} tokens"
        elif ours != theirs:
            cause = "their end or padding tokens differ"
        elif first.tokenizer != other.tokenizer and _tokens(first) != _tokens(other):
            cause = "the same ids stand for different tokens"
        else:
            continue
        raise AacError(
            f"{first.name} and {other.name} cannot be in one ensemble, whose members must share a tokenizer: {cause}. "
            "Train them with the same tokenizer, and on the same sets if it is learned"
        )


def _tokens(member: Member) -> list[object]:
    definition = parse_json(member.tokenizer, member.name)
    return [definition.get(part) for part in _TOKEN_PARTS]


@dataclass(frozen=True)
class TrainedModel:
    card: ModelCard
    encoder: "nn.Module"
    model: "CaptionModel"
    tokenizer: "CaptionTokenizer"
    objective: dict[str, "Tensor"] = field(default_factory=dict)  # the parameters of loss terms, for the next phase
    name: str = "the model"  # for messages about an ensemble

    @property
    def member(self) -> Member:
        return Member(self.name, self.card, self.tokenizer.definition)

    def to(self, device: str) -> Self:
        self.encoder.to(device)
        self.model.to(device)
        return self
