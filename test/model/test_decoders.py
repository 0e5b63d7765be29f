import pytest
import torch
from torch import nn

from espnet2_aac import AacError, check_decoder
from espnet2_aac.config.inference import SampleConf
from espnet2_aac.decode.sampling import sample
from espnet2_aac.encoders.base import pad
from espnet2_aac.model.bart import Bart
from espnet2_aac.model.contracts import first_flaw
from espnet2_aac.model.decoder import Decoder
from test.support import tiny

SMALL = {"layers": 2, "heads": 2, "ffn_size": 16}


class Flawed(Bart):
    def __init__(self, width, vocabulary, flaw: str):
        super().__init__(width, vocabulary, **SMALL)
        self.flaw = flaw

    def forward(self, memory, lengths, tokens):
        logits = super().forward(memory, lengths * 0 + memory.size(1) if self.flaw == "padding" else lengths, tokens)
        changed = {
            "shape": logits[..., 1:],
            "random": logits + torch.rand_like(logits),
            "future": logits + logits[:, -1:],
            "stepper": 1.01 * logits,
        }
        return changed.get(self.flaw, logits)


def test_bart_keeps_the_contract(cli):
    assert "keeps the contract" in cli("check-decoder", "bart", "layers=2", "ffn_size=16").out


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("shape", "logits are"),
        ("random", "random"),
        ("future", "later"),
        ("padding", "padding"),
        ("stepper", "stepper"),
    ],
)
def test_each_flaw_is_found(flaw, message):
    with pytest.raises(AacError, match=f"breaks the contract: .*{message}"):
        check_decoder(f"{__name__}:Flawed", {"flaw": flaw}, width=16)


class Beside(nn.Module):
    """A low-rank adapter around a module."""

    def __init__(self, module):
        super().__init__()
        self.module, self.adapter = module, nn.Sequential(nn.Linear(16, 2), nn.Tanh(), nn.Linear(2, 16))

    def forward(self, x, *arguments, **options):
        output = self.module(x, *arguments, **options)
        return (output[0] + self.adapter(x), None) if isinstance(output, tuple) else output + self.adapter(x)


@pytest.mark.parametrize(
    "place",
    [
        *("layers.0", "layers.1.fc1", "layers.0.self_attn", "layers.1.encoder_attn", "layernorm_embedding"),
        *(f"layers.0.{attention}.{part}_proj" for attention in ("self_attn", "encoder_attn") for part in "qkv"),
    ],
)
@torch.no_grad()
def test_an_adapter_changes_decoding_just_as_it_changes_teacher_forcing(place, device):
    model = tiny.caption_model().to(device)
    encoded = model.encode(*pad([torch.randn(tokens, 8).to(device) for tokens in (50, 13, 31)]))

    def second_token():
        (stepper := model.decoder.start(encoded)).log_probs()
        stepper.extend(torch.arange(3), torch.tensor([4, 5, 6]))
        return stepper.log_probs()

    before = second_token()
    model.decoder.bart.set_submodule(place, Beside(model.decoder.bart.get_submodule(place)).to(device))
    assert (second_token() - before).abs().max() > 1e-3
    assert first_flaw(model.decoder, encoded) is None


@torch.no_grad()
def test_barts_stepper_gives_the_samples_of_the_derived_one_also_once_its_cache_has_grown(device):
    model, conf = tiny.caption_model().to(device), SampleConf(20, temperature=1.5, min_length=40, max_length=70)
    encoded = model.encode(*pad([torch.randn(tokens, 8).to(device) for tokens in (50, 13)]))
    fast, slow = (sample(start(model.decoder, encoded), conf, [0, 1]) for start in (Bart.start, Decoder.start))
    assert [[s.tokens for s in clip] for clip in fast] == [[s.tokens for s in clip] for clip in slow]
    assert [s.log_prob for s in fast[1]] == pytest.approx([s.log_prob for s in slow[1]], abs=1e-4)
