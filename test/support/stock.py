"""The plain computation, from transformers and ESPnet, with our weights. The oracle and the benchmark's baseline."""

import copy

import torch
from transformers import BartConfig, BartForConditionalGeneration
from transformers.modeling_outputs import BaseModelOutput


def stock_bart(model):
    """transformers' whole BART around the decoder of a `CaptionModel`. Its own encoder is never run."""
    config = BartConfig(**model.decoder.bart.config.to_dict() | {"encoder_layers": 0, "is_encoder_decoder": True})
    bart = BartForConditionalGeneration(config).to(model.decoder.output_bias.device)
    bart.model.decoder.load_state_dict(model.decoder.bart.state_dict())
    bart.lm_head.weight = bart.model.decoder.embed_tokens.weight
    bart.final_logits_bias.copy_(model.decoder.output_bias.detach()[None])
    return bart.train(model.training)


def _generate(bart, memory, conf, **options):
    return bart.generate(
        encoder_outputs=BaseModelOutput(last_hidden_state=memory),
        min_length=conf.min_length,
        max_length=conf.max_length,
        no_repeat_ngram_size=conf.no_repeat_ngram,
        **options,
    )


def stock_beam(bart, memory, conf):
    """The best sequence of one clip, with its start token."""
    options = {"num_beams": conf.beams, "early_stopping": True, "length_penalty": conf.length_penalty}
    return _generate(bart, memory, conf, **options)[0].tolist()


def stock_sample(bart, memory, conf):
    options = {"temperature": conf.temperature, "top_k": conf.top_k, "top_p": conf.top_p}
    return _generate(bart, memory, conf, do_sample=True, num_return_sequences=conf.candidates, **options)


@torch.no_grad()
def stock_log_probs(bart, memory, sequences):
    """The mean log-probability of padded sequences that begin with the start token, in a second pass."""
    encoded = BaseModelOutput(last_hidden_state=memory.expand(len(sequences), -1, -1))
    logits = bart(encoder_outputs=encoded, decoder_input_ids=sequences[:, :-1], use_cache=False).logits
    targets = sequences[:, 1:]
    real = targets != bart.config.pad_token_id
    return (logits.log_softmax(2).gather(2, targets[..., None])[..., 0] * real).sum(1) / real.sum(1)


def espnet_beats(path, layer=10, **sizes):
    """ESPnet's BEATs with random weights, which it also saves at `path` in Microsoft's format."""
    from espnet2.beats.encoder import BeatsEncoder

    cfg = {
        "input_patch_size": 16, "embed_dim": 512, "conv_bias": False, "encoder_layers": 12, "encoder_embed_dim": 768,
        "encoder_ffn_embed_dim": 3072, "encoder_attention_heads": 12, "activation_fn": "gelu", "deep_norm": True,
        "layer_norm_first": False, "conv_pos": 128, "conv_pos_groups": 16, "relative_position_embedding": True,
        "num_buckets": 320, "max_distance": 800, "gru_rel_pos": True, **sizes,
    }  # fmt: skip
    encoder = BeatsEncoder(1, beats_config=cfg, max_layer=layer, fbank_mean=15.41663, fbank_std=6.55582).eval()
    with torch.no_grad():
        for name, parameter in encoder.named_parameters():
            if parameter.ndim == 1 or "grep" in name or "relative" in name:  # so that no zero or one hides a fault
                parameter.add_(0.2 * torch.randn_like(parameter))
    state = {key: value for key, value in encoder.state_dict().items() if "_pad." not in key}
    for new, old in ("original0", "weight_g"), ("original1", "weight_v"):
        state = {key.replace(f"parametrizations.weight.{new}", old): value for key, value in state.items()}
    torch.save({"cfg": cfg, "model": state}, path)
    return encoder


def embedder_in_bf16(embed):
    """A copy of a built-in embedder, with its transformer's weights in bf16."""
    embed = copy.deepcopy(embed)
    (embed._model if hasattr(embed, "_model") else embed._encoder.auto_model).bfloat16()
    return embed
