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

from espnet2_aac.audio.clips import read_audio
from espnet2_aac.audio.windows import audio_windows
from espnet2_aac.errors import AacError
from test.support.media import dither, encode, sweep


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
    path = encode(tmp_path / "a.mp3", [sweep(10, 16000)] * 4, 16000)
    tracemalloc.start()
    ends = [window.end for window in audio_windows(path, 0.5)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ends[-1] == pytest.approx(40, abs=0.1) and peak < 40 * 16000 * 4 / 8


def test_opposite_phase_is_mended_and_named_once(tmp_path, warnings):
    stereo = np.stack([wave := sweep(5, 16000), -wave])
    soundfile.write(tmp_path / "a.wav", stereo.T, 16000, "FLOAT")
    for audio in tmp_path / "a.wav", stereo:
        np.testing.assert_array_equal(samples_of(audio, 16000), wave)
        assert len(warnings) == 1 and "opposite phase" in warnings.pop()


VALUES = np.rint(sweep(3, 16000) * 2**15)  # of 16 bits


@pytest.mark.parametrize(
    "samples",
    [
        *(VALUES.astype(kind) for kind in (np.int16, np.int32, np.int64, np.float32, np.float64)),
        VALUES.astype(int).tolist(),
        VALUES.astype(np.int32) << 16,
        np.stack([VALUES, VALUES]).astype(np.int64),
    ],
    ids=lambda samples: str(np.asarray(samples).dtype),
)
def test_samples_whose_scale_is_certain_are_read_at_it(samples, warnings):
    np.testing.assert_array_equal(samples_of(samples, np.int64(16000)), VALUES / 2**15)
    assert not warnings


def test_a_quiet_recording_at_the_top_of_an_int32_stays_quiet():
    quiet = VALUES.astype(np.int32) // 1000
    np.testing.assert_array_equal(samples_of(quiet << 16, 16000), quiet / 2**15)


@pytest.mark.parametrize(
    "samples",
    [VALUES + 0.5, VALUES * 256, VALUES // 256, (VALUES // 256).astype(np.int64), (VALUES * 255).astype(np.int32)],
)
def test_samples_of_an_uncertain_scale_are_refused(samples):
    with pytest.raises(AacError, match="samples reach .* full scale"):
        samples_of(samples, 16000)


def test_nearly_silent_16_bit_values_in_floats_are_not_taken_for_a_loud_sound():
    with pytest.raises(AacError, match="samples reach 3, .* full scale"):
        samples_of(np.rint(3 * np.sin(np.arange(16000))), 16000)


def test_a_float_wav_of_16_bit_values_is_read_rightly_and_any_other_scale_is_refused(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", VALUES, 16000, "FLOAT")
    for wave in samples_of(path), read_audio(path, 16000):
        np.testing.assert_array_equal(wave, VALUES / 2**15)
    soundfile.write(path, VALUES / 7, 16000, "FLOAT")
    with pytest.raises(AacError, match="a.wav: the samples reach"):
        read_audio(path, 16000)


@pytest.mark.parametrize(
    ("channels", "sounding"), [(6, [2]), (8, [2]), (4, [3]), (6, [0, 1]), (6, [3]), (6, range(6)), (3, [1])]
)
def test_one_sound_keeps_its_level_in_any_of_many_channels(tmp_path, channels, sounding, warnings):
    samples = np.zeros((48000, channels), np.float32)
    samples[:, sounding] = (wave := sweep(3, 16000))[:, None]
    soundfile.write(path := tmp_path / "a.flac", samples, 16000, "PCM_24")
    for found in samples_of(path), read_audio(path, 16000), samples_of(samples.T, 16000):
        np.testing.assert_allclose(found, wave, atol=1e-5)
    assert not warnings


def test_surround_sound_is_weighted_as_in_itu_r_bs_775(tmp_path):
    tones = 0.1 * np.sin(2 * np.pi * np.outer(np.arange(16000) / 16000, hertz := [100, 200, 300, 400, 500, 600]))
    soundfile.write(path := tmp_path / "a.flac", tones, 16000)  # FLAC's six channels are FL, FR, FC, LFE, SL and SR
    levels = np.abs(np.fft.rfft(samples_of(path)))[hertz]
    assert levels / levels[2] == pytest.approx([0.707, 0.707, 1, 0, 0.5, 0.5], abs=1e-3)


def test_silence_is_recognised_with_any_dither(tmp_path):
    steps = dither(2, 48000)
    shaped = np.rint(np.diff(steps * 2**15, 6)) / 2**15  # louder, but above 12 kHz
    soundfile.write(mu_law := tmp_path / "a.wav", 8 * steps, 8000, "ULAW")
    lossy = [encode(tmp_path / f"a.{suffix}", [steps]) for suffix in ("mp3", "opus", "m4a")]
    for audio in 0 * steps, steps + 0.01, steps, 256 * steps, shaped / 2, mu_law, *lossy:
        assert all(window.is_silent for window in audio_windows(audio, 2, 48000))


def test_quiet_sound_is_not_silence():
    click = dither(30)
    click[5000:5010] = 0.002
    room = np.random.default_rng(0).normal(0, 10 ** (-84 / 20), 16000)
    for wave in sweep(1, 16000) * 2e-4, room, click:
        [window] = audio_windows(wave, 30, 16000)
        assert not window.is_silent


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
