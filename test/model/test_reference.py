"""Our forward pass against what the authors' implementation computes with the same weights."""

import json
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from espnet2_aac import Captioner
from espnet2_aac.audio.clips import read_audio
from espnet2_aac.config.inference import BeamConf, InferenceConfig, SampleConf
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.decode.beam import beam_search
from espnet2_aac.decode.sampling import ban_tokens, nucleus, sample
from espnet2_aac.encoders.base import build_encoder, extract_features, pad
from espnet2_aac.model.losses import Forward
from espnet2_aac.model_io.load import load_model
from espnet2_aac.text_models import EMBEDDERS
from espnet2_aac.train.objective import Objective
from test.support.tiny import MINILM

CLIPS = ["dog", "rain", "rooster", "chainsaw", "clock_tick", "sea_waves", "long"]


class Reference:
    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.arrays, self.values = np.load(folder / "expected.npz"), json.loads((folder / "expected.json").read_text())
        self.trained = load_model(folder / "released")
        self.trained.to(device)
        self.model, self.decoder = self.trained.model, self.trained.model.decoder
        self.waves = {c: torch.from_numpy(read_audio(folder / f"audio/{c}.wav", 16000)).to(device) for c in CLIPS}
        self.features = dict(zip(CLIPS, extract_features(self.trained.encoder, list(self.waves.values())), strict=True))

    def encode(self, *clips):
        return self.model.encode(*pad([self.features[clip] for clip in clips]))

    def teacher_force(self, encoded, captions):
        texts = [torch.tensor(self.trained.tokenizer.encode(text), device=self.device) for text in captions]
        return self.decoder.teacher_force(encoded.memory, encoded.lengths, *pad(texts))


@pytest.fixture(scope="module")
def reference(shared, device, bart_tokenizer):
    return Reference(shared / "reference", device)


def assert_close(ours, expected):
    np.testing.assert_allclose(torch.as_tensor(ours).detach().cpu(), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def portable_process():
    """A process whose FFT rounds as on every x86 CPU.

    The reference holds the rounding of its fp32 filterbank, which moves a feature by up to 1.6e-4. MKL gives Intel's
    CPUs another FFT, unless it is told not to before its first call.
    """
    with ProcessPoolExecutor(1, get_context("spawn"), os.putenv, ("MKL_CBWR", "COMPATIBLE")) as process:
        yield process


def beats_features(checkpoint, wave, device):
    torch.backends.cudnn.allow_tf32 = False  # the `device` fixture does not reach this process
    encoder = build_encoder("beats", {"checkpoint": str(checkpoint)}).to(device)
    return extract_features(encoder, [torch.from_numpy(wave).to(device)])[0].cpu().numpy()


@pytest.mark.slow  # it starts an interpreter
@pytest.mark.parametrize("source", ["beats.pt", "released"])
@pytest.mark.parametrize("clip", ["dog", "long"])
def test_beats_features_from_either_format(reference, portable_process, source, clip):
    wave = reference.waves[clip].cpu().numpy()
    features = portable_process.submit(beats_features, reference.folder / source, wave, reference.device).result()
    assert_close(features, reference.arrays[f"{clip}.beats_block10"])


@pytest.mark.parametrize("clip", ["dog", "long"])
def test_conformer_output(reference, clip):
    assert_close(
        reference.model.postencode(*pad([reference.features[clip]]))[0][0], reference.arrays[f"{clip}.conformer"]
    )


def test_audio_embeddings_in_one_padded_batch(reference):
    assert_close(reference.encode(*CLIPS).embedding, [reference.arrays[f"{clip}.audio_embedding"] for clip in CLIPS])


@pytest.mark.parametrize("clip", CLIPS)
def test_mean_log_probabilities(reference, clip):
    for caption, expected in reference.values["clips"][clip]["mean_log_prob"].items():
        assert_close(
            -torch.nn.functional.cross_entropy(*reference.teacher_force(reference.encode(clip), [caption])), expected
        )


@pytest.mark.parametrize("clip", CLIPS)
@torch.no_grad()
def test_sampling_distributions(reference, clip):
    for case in reference.values["clips"][clip]["next_token"]:
        stepper = reference.decoder.start(reference.encode(clip))
        log_probs = stepper.log_probs()
        for token in case["prefix"][1:]:
            stepper.extend(*torch.tensor([[0], [token]]))
            log_probs = stepper.log_probs()
        ban_tokens(log_probs, stepper.tokens, 2, SampleConf())
        tokens, probabilities = (row[0].tolist() for row in nucleus(log_probs, SampleConf()))
        ours = {str(token): p for token, p in zip(tokens, probabilities, strict=True) if p > 0}
        assert ours == pytest.approx(case["probabilities"], abs=1e-4)


def test_sampled_tokens_follow_the_reference_distributions(reference):
    tested = 0
    for clip, sequences in zip(
        CLIPS, sample(reference.decoder.start(reference.encode(*CLIPS)), SampleConf(4000), range(7)), strict=True
    ):
        for case in reference.values["clips"][clip]["next_token"]:
            prefix, drawn = tuple(case["prefix"][1:]), Counter()
            for sequence in sequences:
                if sequence.tokens[: len(prefix)] == prefix:
                    drawn[str(sequence.tokens[len(prefix)])] += sequence.count
            assert drawn.keys() <= case["probabilities"].keys()
            if drawn.total() > 200 and len(shares := np.array(list(case["probabilities"].values()))) > 1:
                observed = [drawn[token] for token in case["probabilities"]]
                assert chisquare(observed, drawn.total() * shares / shares.sum()).pvalue > 0.001
                tested += 1
    assert tested >= 3


def test_beam_search_gives_the_same_tokens(reference):
    found = beam_search(reference.decoder.start(reference.encode(*CLIPS)), BeamConf())
    assert [[2, *best.tokens] for best, *_ in found] == [reference.values["clips"][clip]["beam_ids"] for clip in CLIPS]


def test_both_losses(reference):
    batch = reference.values["batch"]
    encoded = reference.encode(*batch["clips"])
    captions = torch.from_numpy(reference.arrays["batch.caption_embeddings"]).to(reference.device)
    logits, targets = reference.teacher_force(encoded, batch["captions"])
    losses = Objective(TrainConfig())(Forward(reference.model, encoded, logits, targets, None, None, captions))
    for ours, name in ("loss_ce", "cross_entropy"), ("loss_infonce", "info_nce"), ("loss", "loss"):
        assert_close(losses[ours], batch[name])


def test_caption_embeddings(reference, minilm):
    embed = EMBEDDERS.build("sentence_transformers", {"model": MINILM}, reference.device)
    assert_close(embed(reference.values["batch"]["captions"]), reference.arrays["batch.caption_embeddings"])


def test_the_command_prints_the_reference_captions(reference, cli):
    out = cli("caption", "--model", reference.folder / "released", "--method", "beam", reference.folder / "audio").out
    expected = [
        f"{reference.folder}/audio/{clip}.wav\t{reference.values['clips'][clip]['beam_text']}" for clip in sorted(CLIPS)
    ]
    assert out.splitlines() == expected


def test_the_release_is_reranked_with_another_embedder(reference, cli, minilm):
    options = "--model", reference.folder / "released", "--embedder", MINILM, "--no-fluency", "--json"
    line = json.loads(cli("caption", *options, reference.folder / "audio/dog.wav").out)
    assert "dog" in line["caption"]
    for candidate in line["candidates"]:
        assert candidate["score"] == pytest.approx(0.3 * candidate["log_prob"] + 0.7 * candidate["similarity"])


def test_a_release_of_other_depths_loads(reference, tmp_path):
    state = torch.load(reference.folder / "released/pytorch_model.bin")
    dropped = ("decoder.layers.1.", "postencoder.layers.1.", "encoder.encoder.layers.11.", "encoder_embed_mlp.")
    torch.save(
        {key: value for key, value in state.items() if not key.startswith(dropped)}, tmp_path / "pytorch_model.bin"
    )
    (tmp_path / "config.json").write_bytes((reference.folder / "released/config.json").read_bytes())
    card = load_model(tmp_path).card
    assert (card.architecture.decoder_conf["layers"], card.architecture.postencoder_conf["layers"]) == (1, 1)
    assert (card.encoder.conf["sizes"]["layers"], card.embedder) == (11, None)


@pytest.mark.slow
def test_the_release_can_be_scored_and_fine_tuned_by_the_recipe(reference, work):
    release = str(reference.folder / "released")
    scored = work.run(tag="released", inference_aac_model=release, inference_args="--method beam")
    assert scored == ["import_model", "decode", "rerank", "score"]

    sizes = (
        f"--encoder_conf checkpoint={release} layer=10 sizes=null "
        "--tokenizer facebook/bart-base --embedder_conf size=384 "
        "--model_conf width=32 downsample_stride=3 max_steps=512 embedding_hidden_size=64 "
        "--postencoder_conf layers=2 heads=4 ffn_size=64 kernel_size=31 --decoder_conf layers=2 heads=16 ffn_size=64"
    )
    still = "--max_epoch 1 --optim_conf lr=1e-9"
    done = work.run(last="finetune", tag="tuned", pretrained_model=release, aac_args=sizes, finetune_args=still)
    assert "finetune" in done and "pretrain" not in done
    tuned = load_model(work.root / "exp/tuned", allow_import=True).model
    assert_close(tuned.downsample.weight, reference.model.downsample.weight.detach().cpu())


def test_a_captioners_score_gives_the_reference_log_probabilities(reference):
    captioner = Captioner(reference.trained, InferenceConfig(method="beam"), reference.device)
    for clip in CLIPS:
        expected = reference.values["clips"][clip]["mean_log_prob"]
        found = captioner.score(reference.waves[clip], list(expected), 16000)
        assert_close(torch.tensor([candidate.log_prob for candidate in found]), list(expected.values()))
