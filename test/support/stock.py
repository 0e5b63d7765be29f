"""The plain computation, from transformers and ESPnet, with our weights. The oracle and the benchmark's baseline."""

import copy
import json
from collections import OrderedDict

import torch
from torch import nn
from transformers import BartConfig, BartForConditionalGeneration, Wav2Vec2ConformerConfig
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.wav2vec2_conformer.modeling_wav2vec2_conformer import Wav2Vec2ConformerEncoder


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


class StockRelease(nn.Module):
    """The paper's model with small random weights, put together from ESPnet's and transformers' modules alone.

    It saves itself into `folder` in the format of the authors' release. Its attributes have the release's names.
    """

    def __init__(self, folder, vocab_size, width=16):
        super().__init__()
        conformer = Wav2Vec2ConformerConfig(
            hidden_size=width, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24, hidden_act="swish",
            conv_depthwise_kernel_size=31, position_embeddings_type="relative", attn_implementation="eager",
        )  # fmt: skip
        bart = BartConfig(
            vocab_size=vocab_size, d_model=width, encoder_layers=0, decoder_layers=2, decoder_attention_heads=4,
            decoder_ffn_dim=24, max_position_embeddings=128, init_std=0.2, attn_implementation="eager",
        )  # fmt: skip
        self.downsample_conv = nn.Conv1d(48, width, kernel_size=4, stride=3)
        self.postencoder = Wav2Vec2ConformerEncoder(conformer)
        head = {"fc1": nn.Linear(width, 20, bias=False), "bn": nn.BatchNorm1d(20), "gelu": nn.GELU()}
        self.encoder_embed_mlp = nn.Sequential(OrderedDict(head, fc2=nn.Linear(20, 6, bias=False)))
        self.cross_embed_positions = nn.Embedding(512 + 2, width)
        self.bart = BartForConditionalGeneration(bart)
        for name, tensor in self.eval().state_dict().items():  # so that no zero or one hides a fault
            if tensor.is_floating_point() and (tensor.ndim == 1 or "bias" in name):
                tensor.add_(0.2 * torch.rand_like(tensor))
        self.bart.final_logits_bias[0, 1] = -30  # never the padding token, which `generate` treats apart

        state = {key: value for key, value in self.state_dict().items() if not key.startswith("bart.")}
        state |= self.bart.model.decoder.state_dict(prefix="decoder.")
        state |= {"lm_head.weight": self.bart.lm_head.weight.data, "final_logits_bias": self.bart.final_logits_bias}
        sizes = {"embed_dim": 24, "encoder_embed_dim": 48, "encoder_ffn_embed_dim": 64, "encoder_attention_heads": 4}
        self.encoder = espnet_beats(folder / "beats.pt", **sizes)
        state |= {f"encoder.{key}": value for key, value in torch.load(folder / "beats.pt")["model"].items()}
        torch.save(state, folder / "pytorch_model.bin")
        config = bart.to_dict() | {"encoder_repr_layer_idx": 10, "encoder_downsample_rate": 3}
        (folder / "config.json").write_text(json.dumps(config))

    @torch.no_grad()
    def forward(self, wave):
        """One clip's BEATs features (P, D), memory (1, T, width) and audio embedding (E,)."""
        features = self.encoder(wave[None], torch.tensor([len(wave)]))[0]
        steps = self.postencoder(self.downsample_conv(features.mT).mT).last_hidden_state
        memory = steps + self.cross_embed_positions(torch.arange(steps.size(1)) + 2)
        return features[0], memory, self.encoder_embed_mlp(steps.mean(dim=1))[0]


def embedder_in_bf16(embed):
    """A copy of a built-in embedder, with its transformer's weights in bf16."""
    embed = copy.deepcopy(embed)
    (embed._model if hasattr(embed, "_model") else embed._encoder.auto_model).bfloat16()
    return embed
