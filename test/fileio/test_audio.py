import struct

import numpy as np
import pytest
import soundfile

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.audio import read_audio, read_windows
from test.support.tiny import noise, write_noise

SUFFIXES = ["wav", "flac", "ogg", "mp3"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_any_format_rate_and_channel_count_becomes_mono_at_the_rate(tmp_path, suffix):
    tone = 0.6 * np.sin(2 * np.pi * 440 * np.arange(88200) / 44100)
    soundfile.write(tmp_path / f"a.{suffix}", np.stack([tone, 0 * tone], axis=1), 44100)
    wave = read_audio(tmp_path / f"a.{suffix}", 16000)
    assert (wave.dtype, wave.shape) == (np.float32, (32000,))
    np.testing.assert_allclose(
        wave[4000:-4000], 0.3 * np.sin(2 * np.pi * 440 * np.arange(4000, 28000) / 16000), atol=0.02
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cut_off_file_is_refused(tmp_path, suffix):
    path = write_noise(tmp_path / f"a.{suffix}", 10)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(AacError, match=f"a.{suffix}: .*(cut off|damaged)"):
        read_audio(path, 16000)


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFF000])
def test_a_streamed_wav_with_an_unset_length_is_whole(tmp_path, size):
    data = bytearray(write_noise(tmp_path / "a.wav").read_bytes())
    data[4:8] = data[40:44] = struct.pack("<I", size)
    (tmp_path / "a.wav").write_bytes(data)
    assert len(read_audio(tmp_path / "a.wav", 16000)) == 16000


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "no such audio file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("<html>"), "not WAV, FLAC, Ogg or MP3"),
        (lambda path: write_noise(path, 0.1), "too short"),
        (lambda path: write_noise(path, 601, 1000), "over the limit of 600 s"),
        (lambda path: soundfile.write(path, noise(1) * np.nan, 16000, "FLOAT"), "NaN"),
    ],
)
def test_an_unusable_file_is_named_with_the_cause(tmp_path, make, message):
    make(tmp_path / "a.wav")
    with pytest.raises(AacError, match=f"a.wav: .*{message}"):
        read_audio(tmp_path / "a.wav", 16000)


def test_windows_are_equal_and_cover_the_file(tmp_path):
    path = write_noise(tmp_path / "a.flac", 10.5)
    windows = list(read_windows(path, 16000, 5))
    assert [(window.start, window.end) for window in windows] == [(0, 3.5), (3.5, 7), (7, 10.5)]
    np.testing.assert_array_equal(np.concatenate([window.wave for window in windows]), read_audio(path, 16000))
    np.testing.assert_array_equal(read_audio(path, 16000, (3.5, 7)), windows[1].wave)
