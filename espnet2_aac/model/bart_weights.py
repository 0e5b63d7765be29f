"""The decoder of a pretrained BART, as the weights that ours starts from."""

from typing import Any

from torch import Tensor
from transformers import BartForConditionalGeneration

from espnet2_aac.errors import AacError, first_line, listing
from espnet2_aac.fileio import hub_layouts
from espnet2_aac.fileio.hub import fetch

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
