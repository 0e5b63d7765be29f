"""What a decoder is. It needs only teacher forcing; a faster way to decode is optional.

What the model's parts share.

A decoder, one token at a time, for a changing set of prefixes. Sampling and beam search know nothing else.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from espnet2_aac.config.model import Vocabulary
from espnet2_aac.errors import AacError


@dataclass(frozen=True)
class Encoded:
    memory: Tensor  # (B, T, width), with positions
    lengths: Tensor  # (B,)
    embedding: Tensor | None  # (B, E), if the model has an embedding head


def init_weights(module: nn.Module) -> None:
    """N(0, 0.02²) and zero bias for every Linear and Embedding in `module`, as BART starts."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            nn.init.normal_(layer.weight, std=0.02)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(B, size), True at real positions and False at padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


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
