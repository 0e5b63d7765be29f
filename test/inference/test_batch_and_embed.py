from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from espnet2_aac import AacError, Captioner
from espnet2_aac.audio.windows import audio_windows
from test.support.tiny import noise, write_noise


@pytest.fixture(scope="module", params=[1, 2], ids=["model", "ensemble"])
def captioner(finished, request):
    models = [finished.exp / "model.zip", finished.exp / "pretrain"][: request.param]
    return Captioner.from_pretrained(models, allow_import=True)


one_model = pytest.mark.parametrize("captioner", [1], indirect=True, ids=["model"])  # where members make no difference


def test_a_batch_gives_what_single_calls_give(captioner, tmp_path):
    path = write_noise(tmp_path / "a.wav", 2, 44100)
    clips = [noise(7), path, path.read_bytes(), *(noise(2 - index / 4, seed=index) for index in range(4))]
    for clip, found in zip(clips, captioner.batch(iter(clips), 16000), strict=True):
        alone = captioner(clip, 16000)
        assert [(c.text, c.start, c.end) for c in found] == [(c.text, c.start, c.end) for c in alone]
        assert [c.score for c in found] == pytest.approx([c.score for c in alone], abs=1e-4)
    assert captioner.batch([]) == []


@one_model
def test_a_long_recording_is_read_at_most_two_batches_ahead(captioner):
    read = []
    windows = (read.append(window) or window for window in audio_windows(noise(13), 0.5, 16000))
    captioned = next(captioner.caption_each([windows], read_ahead=True, candidates=1, max_length=6))
    waiting = [len(read) - done for done, _ in enumerate(captioned)]
    assert len(waiting) == 26 and max(waiting) <= 2 * 4


@one_model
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


def test_options_hold_for_one_call(captioner, finished):
    clip, before = noise(2), captioner(noise(2), 16000)
    assert (
        sum(c.count for c in captioner(clip, 16000, candidates=3, temperature=2.0)) <= 3 < sum(c.count for c in before)
    )
    assert captioner.batch([clip], 16000, method="beam", beams=2)[0] == captioner(clip, 16000, method="beam", beams=2)
    assert all(c.score == c.log_prob for c in captioner(clip, 16000, rerank_conf={"decoder": 1, "encoder": 0}))
    assert captioner(clip, 16000, seed=5) != before == captioner(clip, 16000)
    for options, message in [
        ({"beams": 2}, "no option of the method sample"),
        ({"temperature": 0}, "temperature"),
        ({"method": "beam", "rerank_conf": {"encoder": 1}}, "'rerank_conf' is no option of the method beam"),
        ({"window": 1e4}, "over this model's limit"),
        ({"track": 1}, "samples have no audio track 1"),
    ]:
        with pytest.raises(AacError, match=message):
            captioner(clip, 16000, **options)


def test_a_model_loaded_for_beam_search_can_sample_in_one_call(finished):
    loaded = [
        Captioner.from_pretrained(finished.exp / "model.zip", method=m, allow_import=True) for m in ("beam", None)
    ]
    assert loaded[0](noise(2), 16000, method="sample") == loaded[1](noise(2), 16000)


@one_model
def test_hugging_faces_audio_is_read(captioner, tmp_path):
    path = write_noise(tmp_path / "a.wav", 2, 8000)
    samples = soundfile.read(path)[0]
    decoder = SimpleNamespace(get_all_samples=lambda: SimpleNamespace(data=samples[None], sample_rate=8000))
    rows = [
        {"path": "gone.wav", "array": samples, "sampling_rate": 8000},
        {"path": "gone.wav", "bytes": path.read_bytes()},
        {"path": str(path), "bytes": None},
        decoder,
    ]
    assert [captioner(row) for row in rows] == [captioner(path)] * 4
    with pytest.raises(AacError, match="array and sampling_rate"):
        captioner({"array": samples})
