"""A call describes the whole of its audio, and invents nothing for silence."""

import numpy as np
import pytest

from espnet2_aac import Captioner
from test.support.media import dither, sweep, write_video
from test.support.tiny import noise


@pytest.fixture(scope="module")
def captioner(finished):
    return Captioner.from_pretrained(finished.exp / "model.zip", allow_import=True)


@pytest.mark.parametrize("method", ["sample", "beam"])
def test_long_audio_gives_candidates_ranked_by_their_mean_score_over_its_sounding_windows(captioner, method):
    parts = [sweep(3, 16000), dither(3), noise(3), noise(3, seed=1)]
    found = captioner(audio := np.concatenate(parts), 16000, window=3, method=method)
    texts = [candidate.text for candidate in found]
    assert {(c.start, c.end) for c in found} == {(0, 12)} and len(set(texts)) == len(texts) > 1
    assert [c.score for c in found] == sorted((c.score for c in found), reverse=True)
    along_time = [best.text for best, *_ in captioner.windows(audio, 16000, window=3, method=method)]
    assert along_time[1] == "" and set(along_time) - set(texts) == {""}

    by_window = [captioner.score(parts[index], texts, 16000) for index in (0, 2, 3)]
    means = np.mean([[c.score if method == "sample" else c.log_prob for c in rated] for rated in by_window], axis=0)
    assert [c.score for c in found] == pytest.approx(means, abs=1e-4)
    assert captioner.batch([audio], 16000, window=3, method=method) == [found]


def test_a_longer_window_weighs_more(captioner, tmp_path):
    parts = {0: sweep(1, 16000), 5: noise(3)}
    path = write_video(tmp_path / "a.mkv", parts, codec="pcm_f32le")
    short, long = (captioner.score(part, ["a tone"], 16000)[0].score for part in parts.values())
    [whole] = captioner.score(path, ["a tone"])
    assert (whole.start, whole.end, whole.score) == pytest.approx((0, 8, (short + 3 * long) / 4), abs=1e-4)


def test_silence_has_one_empty_caption_and_does_not_dilute_a_sound(captioner):
    for silence in np.zeros(16000), dither(9):
        [found] = captioner(silence, 16000)
        assert (found.text, found.count, found.start, found.end) == ("", 0, 0, len(silence) / 16000)
    padded = np.concatenate([dither(2), noise(2)])
    assert [c.text for c in captioner(padded, 16000, window=2)] == [c.text for c in captioner(noise(2), 16000)]
    embeddings = captioner.embed_audio([padded, noise(2), dither(1)], 16000, window=2)
    assert embeddings[0] == pytest.approx(embeddings[1], abs=1e-6) and np.linalg.norm(embeddings[2]) == pytest.approx(1)
    assert captioner(noise(1) / 1000, 16000)[0].text
