"""A decoder for espnet2_aac: a GRU that attends to the memory."""

import torch
from torch import Tensor, nn

from espnet2_aac import Decoder, Vocabulary


class GruDecoder(Decoder):
    def __init__(self, width: int, vocabulary: Vocabulary, heads: int = 4) -> None:
        super().__init__(width, vocabulary)
        self.embedding = nn.Embedding(vocabulary.size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.output = nn.Linear(2 * width, vocabulary.size)

    def forward(self, memory: Tensor, memory_lengths: Tensor, tokens: Tensor) -> Tensor:
        states, _ = self.gru(self.embedding(tokens))
        padding = torch.arange(memory.size(1), device=memory.device) >= memory_lengths[:, None]
        heard, _ = self.attention(states, memory, memory, key_padding_mask=padding, need_weights=False)
        return self.output(torch.cat([states, heard], dim=2))
