"""A stepper over steppers, whose next-token probabilities are averaged."""

from collections.abc import Sequence

import torch
from torch import Tensor

from espnet2_aac.model.layers import Encoded
from espnet2_aac.model.stepper import Stepper


class EnsembleStepper(Stepper):
    def __init__(self, members: Sequence[Stepper], encoded: Encoded) -> None:
        super().__init__(encoded, members[0].eos_id)
        self._members = members

    def log_probs(self) -> Tensor:
        members = torch.stack([member.log_probs() for member in self._members])
        top = members.amax(dim=0).clamp(min=torch.finfo(members.dtype).min)
        # Summed in fp64, so that neither the members' order nor a member that is there twice changes a result.
        return top + (members - top).exp().mean(dim=0, dtype=torch.float64).log().float()

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        super().extend(parents, tokens)
        for member in self._members:
            member.extend(parents, tokens)
