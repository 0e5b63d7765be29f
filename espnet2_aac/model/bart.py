"""The BART decoder, with its output matrix tied to its embedding, and its stepper.

The stepper calls the decoder's own layers, so whatever is put on them acts in decoding too. It only stands in for
their attention's cache: transformers' would copy the memory's keys and values for every candidate. Here a clip has
one copy, and its prefixes attend to it together, as the queries of a single call.

The decoder of a pretrained BART, as the weights that ours starts from.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BartConfig, BartForConditionalGeneration
from transformers.models.bart.modeling_bart import BartAttention, BartDecoder

from espnet2_aac.config import Conf
from espnet2_aac.config.model import BartConf, Vocabulary
from espnet2_aac.config.validation import build
from espnet2_aac.errors import AacError, first_line, listing
from espnet2_aac.model.decoder import Decoder, Encoded, Stepper, length_mask
from espnet2_aac.pretrained import Asset, hub_layouts
from espnet2_aac.pretrained.hub import fetch, hub_asset
from espnet2_aac.pretrained.weights import load_strictly

_FIRST_POSITIONS = 32  # of the cache, which grows on demand


class Bart(Decoder):
    def __init__(self, width: int, vocabulary: Vocabulary, pretrained: str | None = None, **sizes: Any) -> None:
        super().__init__(width, vocabulary)
        conf = build(BartConf, sizes, "decoder_conf")
        self.heads, self.max_tokens = conf.heads, conf.max_tokens
        self.bart = BartDecoder(
            BartConfig(
                vocab_size=vocabulary.size,
                pad_token_id=None
                if vocabulary.pad_id == vocabulary.eos_id
                else vocabulary.pad_id,  # it is never trained
                d_model=width,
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
        self.output_bias = nn.Parameter(torch.zeros(vocabulary.size))
        for layer in self.bart.layers:
            layer.self_attn.__class__ = layer.encoder_attn.__class__ = _Attention
        if pretrained and not self.output_bias.is_meta:
            load_strictly(self, pretrained_state(pretrained, self.bart.config), pretrained)

    @staticmethod
    def assets(conf: Conf) -> list[Asset]:
        return [hub_asset(conf["pretrained"], hub_layouts.text_model)] if conf["pretrained"] else []

    @staticmethod
    def portable_conf(conf: Conf) -> Conf:
        return {key: value for key, value in conf.items() if key != "pretrained"}

    def forward(self, memory: Tensor, memory_lengths: Tensor, tokens: Tensor) -> Tensor:
        return self.logits(self._hidden(memory, memory_lengths, tokens))

    def start(self, encoded: Encoded) -> Stepper:
        return _BartStepper(self, encoded)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.bart.embed_tokens.weight, self.output_bias)

    def _logits_at(self, wanted: Tensor, memory: Tensor, memory_lengths: Tensor, tokens: Tensor) -> Tensor:
        return self.logits(self._hidden(memory, memory_lengths, tokens)[wanted])  # none for the padding

    def _hidden(self, memory: Tensor, memory_lengths: Tensor, tokens: Tensor) -> Tensor:
        mask = length_mask(memory_lengths, memory.size(1))
        output = self.bart(input_ids=tokens, encoder_hidden_states=memory, encoder_attention_mask=mask, use_cache=False)
        return output.last_hidden_state


class _Attention(BartAttention):
    def forward(self, hidden_states: Tensor, stepper: "_BartStepper | None" = None, **others: Any) -> Any:
        if stepper is None:
            return super().forward(hidden_states, **others)
        memory = others.get("key_value_states")
        attended = stepper.to_past(self, hidden_states) if memory is None else stepper.to_memory(self, hidden_states)
        return self.out_proj(attended.flatten(1)[:, None]), None


class _BartStepper(Stepper):
    def __init__(self, decoder: Bart, encoded: Encoded) -> None:
        super().__init__(encoded, decoder.vocabulary.eos_id)
        self._decoder, self._memory = decoder, encoded.memory
        count, steps, width = encoded.memory.shape
        self._memory_mask = length_mask(encoded.lengths, steps)[:, None, None]
        self._memory_keys_and_values: dict[int, list[Tensor]] = {}
        # (position, row, layer, key or value, width): rows move as whole blocks, and memory that no
        # prefix reaches is never touched.
        self._past = encoded.memory.new_empty(_FIRST_POSITIONS, count, len(decoder.bart.layers), 2, width)

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        past, (positions, rows, *rest) = self._past[: self.tokens.size(1)], self._past.shape
        if len(past) == positions or len(parents) > rows:
            size = positions * (1 + (len(past) == positions)), rows if len(parents) <= rows else 2 * len(parents)
            self._past = past.new_empty(*size, *rest)
            self._past[: len(past), : len(parents)] = past[:, parents.to(past.device)]
        else:
            moved = (parents != torch.arange(len(parents))).nonzero()[:, 0]
            targets, sources = torch.stack([moved, parents[moved]]).to(past.device)
            past[:, targets] = past[:, sources]
        super().extend(parents, tokens)

    def log_probs(self) -> Tensor:
        bart, last = self._decoder.bart, self.tokens[:, -1:]
        slots = torch.arange(len(last)) - torch.searchsorted(self.clips, self.clips)  # each prefix's place in its clip
        self._places = tuple(torch.stack([self.clips, slots]).to(last.device))
        self._queries = self._memory.new_zeros(len(self._memory), int(slots.max()) + 1, self._memory.size(2))
        x = bart.layernorm_embedding(bart.embed_tokens(last) + bart.embed_positions(last, self.tokens.size(1) - 1))
        for layer in bart.layers:
            x = layer(x, None, self._memory, stepper=self)
        return self._decoder.logits(x[:, 0]).float().log_softmax(dim=1)

    def to_past(self, attention: _Attention, x: Tensor) -> Tensor:
        """The attention of each prefix's newest token `x` (R, 1, width) to the prefix."""
        past = self._past[: self.tokens.size(1), : len(x), attention.layer_idx]
        past[-1, :, 0], past[-1, :, 1] = attention.k_proj(x)[:, 0], attention.v_proj(x)[:, 0]
        keys, values = (self._heads(part) for part in past.permute(2, 1, 0, 3))
        return F.scaled_dot_product_attention(self._heads(attention.q_proj(x)), keys, values)

    def to_memory(self, attention: _Attention, x: Tensor) -> Tensor:
        if attention.layer_idx not in self._memory_keys_and_values:
            projected = attention.k_proj(self._memory), attention.v_proj(self._memory)
            self._memory_keys_and_values[attention.layer_idx] = [self._heads(part).contiguous() for part in projected]
        keys, values = self._memory_keys_and_values[attention.layer_idx]
        self._queries[self._places] = attention.q_proj(x)[:, 0].to(self._queries.dtype)
        attended = F.scaled_dot_product_attention(self._heads(self._queries), keys, values, self._memory_mask)
        return attended.transpose(1, 2)[self._places]

    def _heads(self, x: Tensor) -> Tensor:
        """(B, T, width) to (B, heads, T, width / heads)."""
        return x.unflatten(2, (self._decoder.heads, -1)).transpose(1, 2)


# Its settings that must equal ours, with what our config calls them.
_SETTINGS = {
    "model_type": "the kind of model",
    "d_model": "model_conf.width",
    "decoder_layers": "decoder_conf.layers",
    "decoder_attention_heads": "decoder_conf.heads",
    "decoder_ffn_dim": "decoder_conf.ffn_size",
    "vocab_size": "the tokenizer's size",
    "activation_function": "the activation",
    "scale_embedding": "the scaling of embeddings",
}
_POSITIONS = "embed_positions.weight"


def pretrained_state(source: str, ours: Any) -> dict[str, Tensor]:
    """For a `Bart` whose decoder has the config `ours`. Positions beyond its `max_tokens` are dropped."""
    folder, model_class = fetch(source, hub_layouts.text_model), BartForConditionalGeneration
    theirs = model_class.config_class.get_config_dict(folder)[0]
    theirs = model_class.config_class().to_dict() | theirs
    misfits = [f"{name} is {theirs[key]}" for key, name in _SETTINGS.items() if theirs[key] != getattr(ours, key)]
    if theirs["max_position_embeddings"] < ours.max_position_embeddings:
        misfits.append(f"decoder_conf.max_tokens is {theirs['max_position_embeddings']} at most")
    if misfits:
        raise AacError(f"{source}: does not fit the config. There, {'; '.join(misfits)}")
    try:
        model, report = model_class.from_pretrained(folder, dtype="float32", output_loading_info=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise AacError(f"{source}: its weights cannot be read ({first_line(error)})") from error
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("model.encoder.")):
        raise AacError(f"{source}: its weights lack {listing(missing, 3)}")
    state = model.model.decoder.state_dict()
    state[_POSITIONS] = state[_POSITIONS][: ours.max_position_embeddings + model.model.decoder.embed_positions.offset]
    return {f"bart.{key}": value for key, value in state.items()} | {"output_bias": model.final_logits_bias[0]}
