"""The BART decoder, one token at a time, for a changing set of prefixes.

transformers' cache copies the memory's keys and values for every candidate. Here a clip has one copy,
and its prefixes attend to it together, as the queries of a single attention call.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from espnet2_aac.errors import AacError
from espnet2_aac.kernels import linear
from espnet2_aac.model.caption_model import POSITION_OFFSET, Encoded
from espnet2_aac.model.decoder import CaptionDecoder
from espnet2_aac.model.layers import length_mask


class Stepper:
    """Starts with one prefix a clip: the start token.

    Attributes:
        tokens: (R, t), the live prefixes, grouped by clip.
        clips: (R,), the clip of each, in rising order.
    """

    def __init__(self, decoder: CaptionDecoder, encoded: Encoded, per_clip: int, max_length: int) -> None:
        if max_length > decoder.max_tokens:
            raise AacError(f"max_length is {max_length}, but the decoder has {decoder.max_tokens} positions")
        self._decoder = decoder
        memory = encoded.memory
        count, steps, width = memory.shape
        self._memory_mask = length_mask(encoded.lengths, steps)[:, None, None]
        self._memory = [
            [self._heads(_apply(projection, memory)).contiguous() for projection in _key_value(layer.encoder_attn)]
            for layer in decoder.bart.layers
        ]
        # (position, row, layer, key or value, width): rows move as whole blocks, and memory that no
        # prefix reaches is never touched.
        self._past = memory.new_empty(max_length - 1, count * per_clip, len(self._memory), 2, width)
        self.clips = torch.arange(count, device=memory.device)
        self.tokens = torch.full((count, 1), decoder.eos_id, device=memory.device)

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """Go on with the prefixes `parents` (R',), each longer by its token. The others are dropped."""
        moved = (parents != torch.arange(len(parents), device=parents.device)).nonzero()[:, 0]
        past = self._past[: self.tokens.size(1)]
        past[:, moved] = past[:, parents[moved]]
        self.clips = self.clips[parents]
        self.tokens = torch.cat([self.tokens[parents], tokens[:, None]], dim=1)

    def log_probs(self) -> Tensor:
        """The distribution (R, vocabulary) of each prefix's next token. Call once per length."""
        bart = self._decoder.bart
        rows, length = self.tokens.shape
        x = bart.embed_tokens(self.tokens[:, -1]) + bart.embed_positions.weight[POSITION_OFFSET + length - 1]
        x = bart.layernorm_embedding(x)
        slots = torch.arange(rows, device=x.device) - torch.searchsorted(self.clips, self.clips)
        queries = x.new_zeros(len(self._memory_mask), int(slots.max()) + 1, x.size(1))

        for index, layer in enumerate(bart.layers):
            past = self._past[:length, :rows, index]
            past[-1, :, 0], past[-1, :, 1] = (_apply(part, x) for part in _key_value(layer.self_attn))
            keys, values = (self._heads(part) for part in past.permute(2, 1, 0, 3))
            query = self._heads(_apply(layer.self_attn.q_proj, x)[:, None])
            attended = F.scaled_dot_product_attention(query, keys, values).flatten(1)
            x = layer.self_attn_layer_norm(x + _apply(layer.self_attn.out_proj, attended))

            queries[self.clips, slots] = _apply(layer.encoder_attn.q_proj, x)
            keys, values = self._memory[index]
            attended = F.scaled_dot_product_attention(self._heads(queries), keys, values, self._memory_mask)
            attended = attended.transpose(1, 2)[self.clips, slots].flatten(1)
            x = layer.encoder_attn_layer_norm(x + _apply(layer.encoder_attn.out_proj, attended))

            x = layer.final_layer_norm(x + _apply(layer.fc2, F.gelu(_apply(layer.fc1, x))))
        return self._decoder.logits(x).log_softmax(dim=1)

    def _heads(self, x: Tensor) -> Tensor:
        """(B, T, width) to (B, heads, T, width / heads)."""
        return x.unflatten(2, (self._decoder.heads, -1)).transpose(1, 2)


def _apply(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _key_value(attention: Any) -> tuple[nn.Linear, nn.Linear]:
    return attention.k_proj, attention.v_proj
