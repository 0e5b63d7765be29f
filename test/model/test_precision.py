import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

from espnet2_aac import AacError, Captioner
from espnet2_aac.config.inference import InferenceConfig
from espnet2_aac.decode.sampling import top_k
from espnet2_aac.decode.search import search
from espnet2_aac.encoders.base import build_encoder, extract_features
from espnet2_aac.model import precision as kernels
from espnet2_aac.model.precision import Arithmetic
from test.support import tiny

ERRORS = {"fp32": (0, 1e-6), "bf16": (5e-4, 6e-3), "int8": (2e-3, 2e-2)}  # relative; the least shows that it rounds


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


@pytest.fixture(params=["this CPU", "a plain CPU"])
def cpu(request, monkeypatch):
    if request.param == "a plain CPU":
        monkeypatch.setattr(kernels, "is_native", lambda precision: precision == "fp32")
    kernels._warn_not_native.cache_clear()


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("layer", [lambda: torch.nn.Linear(96, 40), lambda: Conv1D(40, 96)])
@torch.no_grad()
def test_any_layer_is_rounded_as_asked_and_each_row_on_its_own(cpu, caplog, precision, layer):
    torch.manual_seed(0)
    layer, x = layer(), torch.randn(3, 7, 96) * torch.tensor([1e3, 1, 0])[:, None, None]
    layer.bias.normal_(std=0.01)
    compute = Arithmetic(precision, "cpu").wrap(layer)
    found, (least, most) = compute(x), ERRORS[precision]
    assert found.dtype == torch.float32 and least <= error(found[1], layer(x[1])) < most
    torch.testing.assert_close(found[2], layer(x[2]), atol=1e-3, rtol=0)
    assert error(compute(x[1]), found[1]) < 1e-5
    assert ("no faster" in caplog.text) == (not kernels.is_native(precision))
    layer.weight.neg_()
    assert error(compute(x[1]), layer(x[1])) < most


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
@torch.no_grad()
def test_rounding_hides_no_damaged_value(cpu, precision, damage):
    x = torch.randn(3, 64)
    x[1, 20] = damage
    found = Arithmetic(precision, "cpu").wrap(torch.nn.Linear(64, 32))(x)
    assert found.isfinite().sum(dim=1).tolist() == [32, 0, 32]


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("shape", [(1, 37), (5, 1, 3), (2, 3, 4, 64)])
@torch.no_grad()
def test_an_input_can_have_any_shape_and_strides_and_lie_far_from_zero(cpu, precision, shape):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(shape[-1], 17, bias=False), 5 + torch.randn(shape)
    compute = Arithmetic(precision, "cpu").wrap(layer)
    for own in x, x.mT.contiguous().mT, x.repeat_interleave(2, dim=-1)[..., ::2]:
        assert compute(own).shape == (*shape[:-1], 17) and error(compute(own), layer(x)) < ERRORS[precision][1]


def test_training_is_left_alone():
    layer, x = torch.nn.Linear(32, 32), torch.randn(4, 32)
    found = Arithmetic("int8", "cpu").wrap(layer)(x)
    assert found.requires_grad and torch.equal(found, layer(x))


def test_int8_is_refused_on_a_gpu():
    with pytest.raises(AacError, match="int8 is for CPUs"):
        Arithmetic("int8", "cuda")


def test_beats_keeps_its_tokens_in_bf16_and_under_autocast(device):
    sizes = tiny.BEATS_SIZES | {"width": 64, "ffn_size": 128}
    encoder = build_encoder("beats", {"checkpoint": None, "layer": 2, "sizes": sizes}).to(device)
    waves = [torch.from_numpy(tiny.noise(seconds)).to(device) for seconds in (1, 2)]
    exact = torch.cat(extract_features(encoder, waves))
    for context in Arithmetic("bf16", device), torch.autocast(device, torch.bfloat16):
        with context:
            found = torch.cat(extract_features(encoder, waves))
        assert F.cosine_similarity(found, exact).min() > 0.999 and error(found, exact) > 1e-4


@pytest.mark.parametrize("method", ["sample", "beam"])
def test_the_decoder_runs_under_autocast(device, method):
    model, features = tiny.caption_model(sharpness=2).to(device), torch.randn(30, 8).to(device)
    config = InferenceConfig(method=method)
    [exact] = search([model], str, [[features]], ["clip"], config)
    with torch.autocast(device, torch.bfloat16):
        [found] = search([model], str, [[features]], ["clip"], config)
    assert found.hypotheses[0].log_prob == pytest.approx(exact.hypotheses[0].log_prob, abs=0.1)


@pytest.mark.parametrize("size", [5, 2559, 2560, 50265])
def test_the_likeliest_tokens_are_those_of_topk(size):
    log_probs = torch.randn(9, size, generator=torch.Generator().manual_seed(size))
    log_probs[0, -1], log_probs[1, :10] = 9, torch.arange(9, 19)[:size]
    torch.testing.assert_close(top_k(log_probs, 10), tuple(log_probs.topk(min(10, size))), atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_captioner_scores_nearly_as_in_fp32(finished, cli, tmp_path, precision):
    model, clip = finished.exp / "model.zip", tiny.write_noise(tmp_path / "a.wav")
    exact, rounded = (
        Captioner.from_pretrained(model, precision=own, device="cpu", allow_import=True) for own in (None, precision)
    )
    ours, theirs = (own.score(clip, ["a tone beeps"])[0] for own in (rounded, exact))
    assert 0 < abs(ours.log_prob - theirs.log_prob) < 0.05 and 0 < abs(ours.similarity - theirs.similarity) < 0.05
    out = cli(
        "caption", "--model", model, "--allow-import", "--device=cpu", "--json", "--precision", precision, clip
    ).out
    assert json.loads(out)["candidates"][0]["log_prob"] == rounded(clip)[0].log_prob != exact(clip)[0].log_prob
    with pytest.raises(AacError, match="precision"):
        Captioner.from_pretrained(model, precision="fp16", allow_import=True)


@pytest.mark.slow
def test_decoding_in_another_precision_is_redone_from_the_audio_and_packed(work):
    assert work.run(last="pack", inference_args="--precision int8") == ["decode", "rerank", "score", "pack"]
    best = json.loads((work.decoded / "ranked.jsonl").read_text().splitlines()[0])
    clip = next(clip for clip in work.experiment().workspace.clips("synth_test") if clip.id == best["id"])
    found = Captioner.from_pretrained(work.exp / "model.zip", device="cpu", allow_import=True)
    assert found._pipeline.config.precision == "int8"
    assert found(clip.path)[0].text == best["candidates"][0]["text"]
    assert "Decoded in int8" in (work.decoded / "scores.json").read_text()


def test_a_dump_in_another_precision_lies_beside_the_first(work):
    options = {"tag": "rounded", "aac_args": "--feats_precision bf16"}
    assert {"dump_features", "embed_captions"} <= set(work.run(last="embed_captions", **options))
    exact, rounded = (work.experiment(**own).workspace.features("synth_test", True).features for own in ({}, options))
    assert all(0 < np.abs(rounded[key].read() - exact[key].read()).max() < 0.2 for key in exact)
    assert work.run(last="pack") == []
