"""What a decoder is. It needs only teacher forcing; a faster way to decode is optional."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from espnet2_aac.errors import AacError
from espnet2_aac.model.layers import Encoded, length_mask
from espnet2_aac.model.stepper import Stepper
from espnet2_aac.settings.model import Vocabulary


class Decoder(nn.Module, ABC):
    """Built as `Class(width, vocabulary, **decoder_conf)`."""

    max_tokens: int | None = None  # of a caption, if its positions are limited

    def __init__(self, width: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    @abstractmethod
    def forward(self, memory: Tensor, memory_lengths: Tensor, tokens: Tensor) -> Tensor:
        """Logits (B, L, vocabulary) of what follows each of `tokens` (B, L), given the padded memory (B, T, width)."""

    def start(self, encoded: Encoded) -> Stepper:
        """By default every step runs `forward` on the whole prefixes, which is slow and always right."""
        return _Rerunning(self, encoded)

    def teacher_force(
        self,
        memory: Tensor,
        memory_lengths: Tensor,
        targets: Tensor,
        target_lengths: Tensor,
        starts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """For padded `targets` (B, L) that end in EOS: logits (ΣL, vocabulary) and targets (ΣL,) of the real tokens.

        `starts` (B,) are the tokens that come before them, by default EOS.
        """
        if targets.size(1) > (self.max_tokens or targets.size(1)):
            raise AacError(f"a caption has {targets.size(1)} tokens; raise max_tokens in decoder_conf to that")
        first = torch.full_like(targets[:, :1], self.vocabulary.eos_id) if starts is None else starts[:, None]
        inputs = torch.cat([first, targets[:, :-1]], dim=1)
        real = length_mask(target_lengths, targets.size(1))
        return self._logits_at(real, memory, memory_lengths, inputs), targets[real]

    def _logits_at(self, wanted: Tensor, memory: Tensor, memory_lengths: Tensor, tokens: Tensor) -> Tensor:
        return self(memory, memory_lengths, tokens)[wanted]


class _Rerunning(Stepper):
    def __init__(self, decoder: Decoder, encoded: Encoded) -> None:
        super().__init__(encoded, decoder.vocabulary.eos_id)
        self._decoder, self._encoded = decoder, encoded

    def log_probs(self) -> Tensor:
        logits = self._decoder(self._encoded.memory[self.clips], self._encoded.lengths[self.clips], self.tokens)
        return logits[:, -1].float().log_softmax(dim=1)
