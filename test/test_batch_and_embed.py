import numpy as np
import pytest

from espnet2_aac import AacError, Captioner
from test.support.tiny import noise, write_noise


@pytest.fixture(scope="module", params=[1, 2], ids=["model", "ensemble"])
def captioner(finished, request):
    models = [finished.exp / "model.zip", finished.exp / "pretrain"][: request.param]
    return Captioner.from_pretrained(models, allow_import=True)


def test_a_batch_gives_what_single_calls_give(captioner, tmp_path):
    path = write_noise(tmp_path / "a.wav", 2, 44100)
    clips = [noise(7), path, path.read_bytes(), *(noise(2 - index / 4, seed=index) for index in range(4))]
    for clip, found in zip(clips, captioner.batch(iter(clips), 16000), strict=True):
        alone = captioner(clip, 16000)
        assert [(c.text, c.start, c.end) for c in found] == [(c.text, c.start, c.end) for c in alone]
        assert [c.score for c in found] == pytest.approx([c.score for c in alone], abs=1e-4)
    assert captioner.batch([]) == []


def test_bad_clips_are_named(captioner):
    with pytest.raises(AacError, match=r"clips\[1\]: .*too short"):
        captioner.batch([noise(1), noise(0.01)], 16000)
    with pytest.raises(AacError, match="a list of clips"):
        captioner.embed_audio("rain.wav")


def test_the_product_of_embeddings_is_the_similarity(captioner):
    candidates = captioner(noise(2), 16000)
    audio = captioner.embed_audio([noise(7), noise(2)], 16000)
    text = captioner.embed_text([f"{c.text.upper()}!" for c in candidates])
    assert text @ audio[1] == pytest.approx([c.similarity for c in candidates], abs=1e-5)
    assert np.linalg.norm(audio, axis=1) == pytest.approx(1)
    assert captioner.embed_audio([]).shape == captioner.embed_text([]).shape == (0, audio.shape[1])
