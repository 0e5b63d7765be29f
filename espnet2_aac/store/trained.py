"""A whole captioning model in memory."""

from dataclasses import dataclass, field
from typing import Self

from torch import Tensor, nn

from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.store.card import ModelCard
from espnet2_aac.store.members import Member
from espnet2_aac.store.tokenizer import CaptionTokenizer


@dataclass(frozen=True)
class TrainedModel:
    card: ModelCard
    encoder: nn.Module
    model: CaptionModel
    tokenizer: CaptionTokenizer
    objective: dict[str, Tensor] = field(default_factory=dict)  # the parameters of loss terms, for the next phase
    name: str = "the model"  # for messages about an ensemble

    @property
    def member(self) -> Member:
        return Member(self.name, self.card, self.tokenizer.definition)

    def to(self, device: str) -> Self:
        self.encoder.to(device)
        self.model.to(device)
        return self
