import pytest
import torch

from espnet2_aac.encoders.base import build_encoder, extract_features
from espnet2_aac.errors import AacError
from test.support.stock import espnet_beats
from test.support.tiny import noise


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("beats") / "beats.pt"
    return espnet_beats(
        path, embed_dim=24, encoder_embed_dim=48, encoder_ffn_embed_dim=64, encoder_attention_heads=4
    ), path


@pytest.mark.parametrize("seconds", [1.0, 18.0])  # the second passes the bias's maximum distance
def test_equals_espnets_implementation(stock, seconds, device):
    theirs, path = stock
    wave = torch.from_numpy(noise(seconds))
    with torch.no_grad():
        expected = theirs(wave[None], torch.tensor([len(wave)]))[0][0]
    ours = extract_features(build_encoder("beats", {"checkpoint": str(path)}).to(device), [wave.to(device)])[0]
    torch.testing.assert_close(ours.cpu(), expected, atol=1e-4, rtol=0)


def test_gradients_reach_the_first_block_when_unfrozen(stock):
    encoder = build_encoder("beats", {"checkpoint": str(stock[1])})
    encoder(torch.from_numpy(noise(1))[None], torch.tensor([16000]))[0][..., 0].sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in encoder.parameters())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c["model"].pop("encoder.layers.3.fc2.bias"), "missing: 'blocks.3.fc2.bias'"),
        (lambda c: c["model"].pop("encoder.layers.3.self_attn.k_proj.bias"), "not a whole BEATs"),
        (lambda c: c["model"].update(extra=torch.zeros(1)), "unexpected: 'extra'"),
        (lambda c: c["model"].update({"layer_norm.bias": torch.zeros(3)}), "another shape"),
        (lambda c: c["cfg"].update(deep_norm=False), "deep_norm"),
        (lambda c: c.update(code=print), "never loaded"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(stock, tmp_path, damage, message):
    damage(content := torch.load(stock[1]))
    torch.save(content, tmp_path / "bad.pt")
    with pytest.raises(AacError, match=f"bad.pt: .*{message}"):
        build_encoder("beats", {"checkpoint": str(tmp_path / "bad.pt")})
