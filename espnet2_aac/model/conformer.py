"""The paper's Conformer postencoder, made of the modules of transformers' `Wav2Vec2ConformerEncoder`.

That class's `forward` lets padding into the depthwise convolution. Ours masks it, so a clip's result in evaluation mode
does not depend on its batch. In training, BatchNorm's statistics count the padded frames too, as the authors' do.
"""

from typing import Any

from pydantic import PositiveInt
from torch import Tensor, nn
from transformers import Wav2Vec2ConformerConfig
from transformers.models.wav2vec2_conformer.modeling_wav2vec2_conformer import Wav2Vec2ConformerEncoder

from espnet2_aac.config.model import Dropout
from espnet2_aac.errors import AacError
from espnet2_aac.model.decoder import init_weights, length_mask


class Conformer(nn.Module):
    """A stack of Conformer blocks with relative positions. The defaults are the paper's."""

    def __init__(
        self,
        width: int,
        layers: PositiveInt = 2,
        heads: PositiveInt = 12,
        ffn_size: PositiveInt = 1536,
        kernel_size: PositiveInt = 31,
        dropout: Dropout = 0.1,
    ) -> None:
        super().__init__()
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
            max_source_positions=512,  # longer inputs get a table of their own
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
        init_weights(self)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Run the blocks on padded steps (B, T, width), and return the same shape with the unchanged lengths."""
        real = length_mask(lengths, x.size(1))
        x = self.encoder.dropout(x.masked_fill(~real[..., None], 0))
        positions = self._positions(x)
        for layer in self.encoder.layers:
            x = x + 0.5 * layer.ffn1(layer.ffn1_layer_norm(x))
            attended, _ = layer.self_attn(layer.self_attn_layer_norm(x), real[:, None, None], positions)
            x = x + layer.self_attn_dropout(attended)
            x = x + _convolve(layer.conv_module, x, real)
            x = layer.final_layer_norm(x + 0.5 * layer.ffn2(layer.ffn2_layer_norm(x)))
        return self.encoder.layer_norm(x), lengths

    def _positions(self, x: Tensor) -> Tensor:
        """Return the relative position embeddings (1, 2T − 1, width) for `x` (B, T, width).

        The library's `forward` would store a longer table in the module, which threads and DDP share.
        """
        table = self.encoder.embed_positions.extend_pe(x, self.encoder.embed_positions.pe)
        middle = table.size(1) // 2
        return table[:, middle - x.size(1) + 1 : middle + x.size(1)]


def _convolve(module: Any, x: Tensor, real: Tensor) -> Tensor:
    """Apply a block's convolution module to (B, T, width), with zeros where `real` (B, T) is False."""
    x = module.glu(module.pointwise_conv1(module.layer_norm(x).transpose(1, 2)))
    x = module.activation(module.batch_norm(module.depthwise_conv(x * real[:, None])))
    return module.dropout(module.pointwise_conv2(x)).transpose(1, 2)
