"""A decoder, one token at a time, for a changing set of prefixes. Sampling and beam search know nothing else."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from espnet2_aac.model.layers import Encoded


class Stepper(ABC):
    """Starts with one prefix a clip: the start token, which is EOS.

    Attributes:
        tokens: (R, t), the live prefixes, grouped by clip, on the memory's device.
        clips: (R,), the clip of each, in rising order. On the CPU, so that reading it never waits for a GPU.
    """

    def __init__(self, encoded: Encoded, eos_id: int) -> None:
        self.eos_id = eos_id
        self.clips = torch.arange(len(encoded.memory))
        self.tokens = torch.full((len(self.clips), 1), eos_id, device=encoded.memory.device)

    @abstractmethod
    def log_probs(self) -> Tensor:
        """The distribution (R, vocabulary) of each prefix's next token, in fp32. Called once for each length."""

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """Keep only the prefixes `parents` (R',), each longer by its token. Both arguments are on the CPU."""
        self.clips = self.clips[parents]
        parents, tokens = torch.stack([parents, tokens]).to(self.tokens.device)
        self.tokens = torch.cat([self.tokens[parents], tokens[:, None]], dim=1)
