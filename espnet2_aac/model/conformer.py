"""The Conformer postencoder: transformers' `Wav2Vec2ConformerEncoder`, made blind to padding."""

from contextlib import ExitStack

from torch import Tensor, nn
from transformers import Wav2Vec2ConformerConfig
from transformers.models.wav2vec2_conformer.modeling_wav2vec2_conformer import Wav2Vec2ConformerEncoder

from espnet2_aac.errors import AacError
from espnet2_aac.model.layers import init_weights, length_mask


class Conformer(nn.Module):
    def __init__(
        self,
        width: int,
        layers: int = 2,
        heads: int = 12,
        ffn_size: int = 1536,
        kernel_size: int = 31,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if min(layers, heads, ffn_size, kernel_size) < 1 or not 0 <= dropout < 1:
            raise AacError("postencoder_conf: sizes must be above 0, and dropout from 0 to below 1")
        if width % heads or width % 2 or kernel_size % 2 == 0:
            raise AacError(
                f"postencoder_conf: the width ({width}) must be even and a multiple of heads ({heads}), "
                f"and kernel_size ({kernel_size}) must be odd"
            )
        config = Wav2Vec2ConformerConfig(
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            intermediate_size=ffn_size,
            hidden_act="swish",
            conv_depthwise_kernel_size=kernel_size,
            position_embeddings_type="relative",
            max_source_positions=512,  # its table grows on demand
            hidden_dropout=dropout,
            activation_dropout=dropout,
            attention_dropout=dropout,
            conformer_conv_dropout=dropout,
            layerdrop=0.0,
            num_conv_pos_embeddings=1,
            num_conv_pos_embedding_groups=1,
            attn_implementation="sdpa",  # without one, the attention mask is silently ignored
        )
        self.encoder = Wav2Vec2ConformerEncoder(config)
        del self.encoder.pos_conv_embed  # never called, and DDP would wait for its gradient
        # As a buffer, the table would be broadcast by DDP, though it may have grown on one device only.
        table = self.encoder.embed_positions.pe
        del self.encoder.embed_positions.pe
        self.encoder.embed_positions.pe = table.clone()
        init_weights(self)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, width) to the same."""
        mask = length_mask(lengths, x.size(1))

        def zero_padding(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0] * mask[:, None]

        with ExitStack() as hooks:  # the attention mask does not reach the depthwise convolution
            for layer in self.encoder.layers:
                hooks.enter_context(layer.conv_module.depthwise_conv.register_forward_pre_hook(zero_padding))
            # The encoder zeroes its input's padding in place.
            return self.encoder(x.clone(), attention_mask=mask).last_hidden_state, lengths
