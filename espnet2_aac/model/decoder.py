"""The BART decoder, with its output matrix tied to its embedding."""

import torch
from torch import Tensor, nn
from transformers import BartConfig
from transformers.models.bart.modeling_bart import BartDecoder

from espnet2_aac.errors import AacError
from espnet2_aac.kernels import linear
from espnet2_aac.model.layers import length_mask
from espnet2_aac.settings.model import Architecture


class CaptionDecoder(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        conf = architecture.decoder_conf
        self.eos_id, self.heads, self.max_tokens = architecture.eos_id, conf.heads, conf.max_tokens
        self.bart = BartDecoder(
            BartConfig(
                vocab_size=architecture.vocab_size,
                pad_token_id=architecture.pad_id,
                d_model=architecture.model_conf.width,
                decoder_layers=conf.layers,
                decoder_attention_heads=conf.heads,
                decoder_ffn_dim=conf.ffn_size,
                max_position_embeddings=conf.max_tokens,
                dropout=conf.dropout,
                attention_dropout=conf.dropout,
                activation_dropout=conf.dropout,
                attn_implementation="sdpa",
            )
        )
        self.output_bias = nn.Parameter(torch.zeros(architecture.vocab_size))

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.bart.embed_tokens.weight, self.output_bias)

    def forward(
        self, memory: Tensor, memory_lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Teacher forcing.

        Args:
            memory: (B, T, width).
            targets: (B, L), each caption's tokens and then EOS.

        Returns:
            Logits (ΣL, vocabulary) and their targets (ΣL,): real tokens only, caption after caption.
        """
        if targets.size(1) > self.max_tokens:
            raise AacError(f"a caption has {targets.size(1)} tokens; raise max_tokens in decoder_conf to that")
        inputs = torch.cat([torch.full_like(targets[:, :1], self.eos_id), targets[:, :-1]], dim=1)
        hidden = self.bart(
            input_ids=inputs,
            encoder_hidden_states=memory,
            encoder_attention_mask=length_mask(memory_lengths, memory.size(1)),
            use_cache=False,
        ).last_hidden_state
        real = length_mask(target_lengths, targets.size(1))
        return self.logits(hidden[real]), targets[real]
