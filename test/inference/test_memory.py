"""When a GPU's memory runs out, captioning goes on with less. The device `cpu:0` stands in for the GPU."""

import pytest
import torch

from espnet2_aac import AacError
from espnet2_aac.inference import pipeline
from test.inference.conftest import SAMPLE_MODEL
from test.support.tiny import noise, write_noise

GPU = "cpu:0"
CLIPS = [noise(0.5, seed=seed) for seed in range(5)]


@pytest.fixture
def gpu(monkeypatch):
    """Records batch sizes and the embedder's devices. `fits` says if a batch fits, `embedder_fits` if that loads."""

    class Gpu:
        batches, embedders, embedder_fits = [], [], True

        def fits(self, size):
            return True

    def require(fits):
        if not fits:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")

    def search(self, features, digests, real=pipeline.Pipeline.search):
        gpu.batches.append(len(digests))
        require(gpu.fits(len(digests)))
        return real(self, features, digests)

    def load_embedder(card, device, precision, real=pipeline.load_embedder):
        gpu.embedders.append(device)
        require(device == "cpu" or gpu.embedder_fits)
        return real(card, device, precision)

    gpu = Gpu()
    monkeypatch.setattr(pipeline.Pipeline, "search", search)
    monkeypatch.setattr(pipeline, "load_embedder", load_embedder)
    return gpu


def test_the_batch_is_halved_and_then_the_embedder_moves_to_the_cpu(packed_with, gpu):
    captioner = packed_with({"sample_conf": {"candidates": 2}}, device=GPU)
    expected = [found[0].text for found in captioner.batch(CLIPS, 16000)]
    gpu.batches.clear()
    gpu.fits = lambda size: size == 1 and len(gpu.batches) > 3
    assert [found[0].text for found in captioner.batch(CLIPS, 16000)] == expected
    assert gpu.batches == [5, 2, 1, *[1] * 5] and gpu.embedders == [GPU, "cpu"]


def test_an_embedder_that_does_not_fit_is_loaded_on_the_cpu(packed_with, gpu):
    gpu.embedder_fits = False
    assert packed_with({}, device=GPU)(CLIPS[0], 16000)[0].similarity and gpu.embedders == [GPU, "cpu"]


def test_the_last_advice_names_options_that_the_command_has(packed_with, gpu, cli, tmp_path):
    gpu.fits = lambda size: False
    with pytest.raises(AacError, match="too little free memory.*device='cpu'"):
        packed_with({}, device=GPU)(CLIPS[0], 16000)
    words = "--model", SAMPLE_MODEL, "--allow-import", "--device", GPU
    advice = cli("caption", write_noise(tmp_path / "a.wav"), *words, succeeds=False).err
    named = [word for word in advice.split() if word.startswith("--")]
    assert named == ["--device", "--window"] and all(word in cli("caption", "--help").out for word in named)
