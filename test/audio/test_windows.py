import io
import os
import sys
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr

from espnet2_aac.audio.windows import audio_windows
from espnet2_aac.errors import AacError
from test.support.media import encode, sweep


def samples_of(audio, sample_rate=None):
    return np.concatenate([window.wave for window in audio_windows(audio, 2, sample_rate)])


def test_windows_are_equal_and_give_any_rate(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", sweep(10.5, 16000), 16000)
    windows, whole = list(audio_windows(path, 5)), soundfile.read(path, dtype="float32")[0]
    assert [(w.start, w.end, w.total_seconds) for w in windows] == [(0, 3.5, 10.5), (3.5, 7, 10.5), (7, 10.5, 10.5)]
    np.testing.assert_array_equal(np.concatenate([window.at(16000) for window in windows]), whole)
    np.testing.assert_array_equal(windows[1].at(48000), soxr.resample(whole[56000:112000], 16000, 48000))


@pytest.mark.parametrize("suffix", ["flac", "mp3", "m4a"])
def test_bytes_file_objects_and_pipes_give_the_files_samples(tmp_path, suffix, monkeypatch):
    data = (path := encode(tmp_path / f"a.{suffix}", [sweep(5)])).read_bytes()
    os.mkfifo(fifo := tmp_path / "fifo")
    threading.Thread(target=fifo.write_bytes, args=[data], daemon=True).start()
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=SimpleNamespace(read=io.BytesIO(data).read)))
    (after_other_data := io.BytesIO(b"head" + data)).seek(4)
    with path.open("rb") as file:
        for audio in fifo, str(path), data, memoryview(data), file, after_other_data, "-":
            np.testing.assert_array_equal(samples_of(audio), samples_of(path))
        assert not file.closed


def test_a_long_file_is_never_in_memory_as_a_whole(tmp_path):
    path = encode(tmp_path / "a.mp3", [sweep(10, 16000)] * 12, 16000)
    tracemalloc.start()
    ends = [window.end for window in audio_windows(path, 2)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ends[-1] == pytest.approx(120, abs=0.1) and peak < 120 * 16000 * 4 / 8


def test_opposite_phase_is_mended_and_named_once(tmp_path, warnings):
    stereo = np.stack([wave := sweep(5, 16000), -wave])
    soundfile.write(tmp_path / "a.wav", stereo.T, 16000, "FLOAT")
    for audio in tmp_path / "a.wav", stereo:
        np.testing.assert_array_equal(samples_of(audio, 16000), wave)
        assert len(warnings) == 1 and "opposite phase" in warnings.pop()


@pytest.mark.parametrize(
    ("make", "warning"),
    [
        (lambda wave: wave, None),
        (lambda wave: 3 * np.stack([wave, wave], axis=1), None),
        (lambda wave: (wave * 100).astype(np.int16), None),
        (lambda wave: (wave * 2**31).astype(np.int32), None),
        (lambda wave: (wave * 0).astype(np.int64), None),
        (lambda wave: (wave * 2**15).astype(np.int32), "int32 has a full scale of 2**31"),
        (lambda wave: (wave * 2**15).astype(np.int64), "int64 has a full scale of 2**63"),
        (lambda wave: wave * 2**15, "floats have a full scale of 1"),
        (lambda wave: np.stack([wave] * 3), "3 rows are mixed"),
    ],
)
def test_a_doubtful_array_gets_one_warning(warnings, make, warning):
    assert len(samples_of(make(sweep(5, 16000)), np.int64(16000))) == 80000
    assert [warning in message for message in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (None, 16000, "not NoneType"),
        (3, None, "not int"),
        (["a.wav", "b.wav"], 16000, "expected float or signed samples"),
        ([[0.0], [0.0, 0.0]], 16000, "this list is no array"),
        (np.zeros((2, 2, 9000)), 16000, "expected float or signed samples"),
        (np.zeros(0), 16000, "too short"),
        (np.zeros(9000), None, "need their rate"),
        (np.zeros(9000), "16000", "whole number of Hz"),
        (np.zeros(9000), float("nan"), "whole number of Hz"),
        (np.zeros(9000), -1, "outside 1,000"),
        (io.StringIO("text"), None, "mode 'rb'"),
        (b"", None, "empty"),
        ("a\0.wav", None, "no such audio file"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(audio, rate, message):
    with pytest.raises(AacError, match=message):
        samples_of(audio, rate)
