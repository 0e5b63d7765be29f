import os
import struct
import subprocess
import sys

import av
import kaldiio
import numpy as np
import pytest
import soundfile

from espnet2_aac.audio import track
from espnet2_aac.audio.clips import clip_seconds, read_audio, read_clip
from espnet2_aac.data.audio_files import search_folder
from espnet2_aac.data.datadir import Clip, read_data_dir
from espnet2_aac.errors import AacError
from test.support.media import CODECS, duration, encode, sweep

RATE = 48000
SUFFIXES = ["wav", "rf64", "w64", "aiff", "au", "caf", "ogg", *CODECS]
WITHOUT_LENGTH = ["aac", "ac3", "eac3", "ts", "mpg"]


def write(path, seconds=3, rate=RATE, **options):
    if path.suffix[1:] in CODECS:
        return encode(path, [sweep(seconds, rate)], rate, **options)
    soundfile.write(path, sweep(seconds, rate), rate)
    return path


def clip(path, **fields):
    return Clip("utt1", path, path.name, **fields)


def noise(frames, channels=1):
    return np.random.default_rng(0).uniform(-0.5, 0.5, (frames, channels))


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_any_rate_and_channel_count_becomes_mono_at_the_rate(tmp_path, suffix):
    tone = 0.6 * np.sin(2 * np.pi * 440 * np.arange(88200) / 44100)
    soundfile.write(tmp_path / f"a.{suffix}", np.stack([tone, 0 * tone], axis=1), 44100)
    wave = read_audio(tmp_path / f"a.{suffix}", 16000)
    assert (wave.dtype, wave.shape) == (np.float32, (32000,))
    np.testing.assert_allclose(
        wave[4000:-4000], 0.3 * np.sin(2 * np.pi * 440 * np.arange(4000, 28000) / 16000), atol=0.02
    )


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(
    "kind",
    [
        "wav PCM_U8",
        "wav PCM_16",
        "wav PCM_24",
        "wav PCM_32",
        "wav FLOAT",
        "wav DOUBLE",
        "wav ULAW",
        "flac PCM_16",
        "flac PCM_24",
    ],
)
def test_wav_and_flac_give_libsndfiles_bits(tmp_path, kind, channels):
    suffix, subtype = kind.split()
    samples = noise(40001, channels)
    samples[:3] = -0.0
    soundfile.write(path := tmp_path / f"a.{suffix}", samples, 16000, subtype)
    expected = soundfile.read(path, dtype="float32", always_2d=True)[0].mean(axis=1)
    assert read_audio(path, 16000).tobytes() == expected.tobytes()
    assert read_audio(path, 16000, (1.3, 2.2)).tobytes() == expected[20800:35200].tobytes()
    assert read_clip(clip(path), 16000).is_plain == (channels == 1)
    assert not read_clip(clip(path), 8000).is_plain


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_format_is_found_and_read_by_its_content(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}")
    (tmp_path / "notes.txt").touch()
    (tmp_path / "._a.wav").touch()
    assert search_folder(tmp_path) == ([path], [tmp_path / "notes.txt"])
    wave = read_audio(path := path.rename(tmp_path / "misnamed.wav"), RATE)
    assert len(wave) / RATE == duration(path) == pytest.approx(3, abs=0.06)
    assert wave.std() == pytest.approx(sweep(3).std(), rel=0.1)


def test_amr_is_read(tmp_path):
    (path := tmp_path / "a.amr").write_bytes(b"#!AMR\n" + 50 * (b"\x3c" + bytes(range(31))))  # frames of 20 ms
    assert search_folder(tmp_path)[0] == [path] and len(read_audio(path, 8000)) == 8000


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch, warnings):
    def scandir(path, real=os.scandir):  # permissions would not stop root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    (tmp_path / "locked").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    assert search_folder(tmp_path) == ([], [])
    assert warnings == [f"{tmp_path}/locked: passed over, since it cannot be listed (Permission denied)"]


@pytest.mark.parametrize("suffix", ["mp3", "flac", "webm", "opus"])
def test_a_piped_file_without_a_length_is_read_to_its_end(tmp_path, suffix):
    path = encode(tmp_path / f"a.{suffix}", [sweep(1), np.zeros(9 * RATE, np.float32)], piped=True)
    assert len(read_audio(path, RATE)) / RATE == pytest.approx(10, abs=0.06)


def test_an_mp3_without_a_header_that_begins_quietly_is_not_taken_for_cut_off(tmp_path):
    with av.open(str(path := tmp_path / "a.mp3"), "w", options={"write_xing": "0"}) as container:
        stream = container.add_stream("libmp3lame", RATE, {"flags": "qscale", "global_quality": "236"}, layout="mono")
        wave = np.concatenate([np.zeros(3 * RATE), noise(3 * RATE)[:, 0]]).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(wave[None], "flt", "mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(str(path)) as container:
        assert container.duration > 10e6  # FFmpeg's guess, from the small frames of the silence
    assert len(read_audio(path, RATE)) / RATE == pytest.approx(6, abs=0.06)


@pytest.mark.parametrize("second_rate", [RATE, 16000])
@pytest.mark.parametrize("suffix", ["mp3", "ogg", "opus", "wav", "rf64", "aiff", "m4a", "webm"])
def test_joined_files_are_read_to_the_end_of_the_last(tmp_path, suffix, second_rate):
    first, second = write(tmp_path / f"a.{suffix}", 3), write(tmp_path / f"b.{suffix}", 4, second_rate)
    (path := tmp_path / f"joined.{suffix}").write_bytes(b"".join(p.read_bytes() for p in (first, second, first)))
    reading, slack = read_clip(clip(path), RATE), 0.2 if suffix == "mp3" else 0.03
    assert (len(reading.wave) / RATE, reading.remarks, reading.is_plain) == (pytest.approx(10, abs=slack), (), False)
    for start in 8.5, 2, 4.5:
        assert len(read_audio(path, RATE, (start, -1))) / RATE == pytest.approx(10 - start, abs=slack)
        assert len(read_audio(path, RATE, (start, start + 1.25))) == 1.25 * RATE


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_a_big_endian_wav_is_not_noise(tmp_path, subtype):
    soundfile.write(path := tmp_path / "a.wav", noise(48000, 2), 16000, subtype, endian="BIG")
    expected = soundfile.read(path, dtype="float32")[0].mean(axis=1)
    for start in 2, 0, 2:
        np.testing.assert_array_equal(read_audio(path, 16000, (start, -1)), expected[16000 * start :])


@pytest.mark.parametrize("size", [0, 16000, 0xFFFFFFFF, 0x7FFFF000])
def test_a_wav_whose_size_was_never_finished_is_whole(tmp_path, size):
    soundfile.write(path := tmp_path / "a.wav", noise(16000), 16000)
    expected, data = soundfile.read(path, dtype="float32")[0], bytearray(path.read_bytes())
    data[4:8] = data[40:44] = struct.pack("<I", size)
    path.write_bytes(data)
    np.testing.assert_array_equal(read_audio(path, 16000), expected)


@pytest.mark.parametrize(
    ("suffix", "tail"),
    [
        ("wav", b"iXML" + struct.pack("<I", 9000) + b"x" * 9000),
        ("wav", bytes(9000)),
        ("flac", b"TAG" + b"x" * 125),
        ("mp3", b"TAG" + b"x" * 125),
        ("mp3", bytes(9000)),
        ("ogg", b"TAG" + b"x" * 125),
        ("m4a", b"a phone's own trailer"),
    ],
    ids=lambda value: str(value[:4]),
)
def test_tags_and_padding_after_the_sound_are_not_sound(tmp_path, suffix, tail):
    expected = read_audio(path := write(tmp_path / f"a.{suffix}"), RATE)
    path.write_bytes(path.read_bytes() + tail)
    reading = read_clip(clip(path), RATE)
    assert (len(reading.wave), reading.remarks) == (pytest.approx(len(expected), abs=1152 * (suffix == "mp3")), ())


def test_a_tag_that_is_not_utf8_does_not_matter(tmp_path):
    with soundfile.SoundFile(path := tmp_path / "a.wav", "w", 16000, 1) as file:
        file.title = "Cafe"
        file.write(noise(16000))
    path.write_bytes(path.read_bytes().replace(b"Cafe", b"Caf\xe9"))
    assert len(read_audio(path, 16000)) == 16000


@pytest.mark.parametrize("suffix", [suffix for suffix in SUFFIXES if suffix not in WITHOUT_LENGTH])
def test_a_cut_off_file_is_refused(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", 10, **{"movflags": "faststart"} if suffix == "mp4" else {})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(AacError, match=f"a.{suffix}: .*cut off"):
        read_audio(path, 16000)


@pytest.mark.parametrize("suffix", ["flac", "mp3", "ogg", "opus"])
def test_damage_in_the_middle_is_never_silent(tmp_path, suffix):
    data = bytearray((path := write(tmp_path / f"a.{suffix}", 10)).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 2000] = bytes(2000)
    path.write_bytes(data)
    try:
        (message,) = read_clip(clip(path), RATE).remarks
    except AacError as error:
        message = str(error)
    assert message.startswith(str(path)) and "damaged" in message.removeprefix(str(path))


def silent_video(path):
    with av.open(str(path), "w", "mp4") as container:
        video = container.add_stream("mpeg4", 1, width=16, height=16)
        container.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode(None)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "no such audio file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("<html>"), "not WAV, FLAC, MP3"),
        (lambda path: write(path, 0.1), "too short"),
        (lambda path: soundfile.write(path, noise(0), 16000), "too short"),
        (lambda path: write(path, 601, 1000), "over the limit of 600 s"),
        (lambda path: write(path, 1, 500), "500 Hz is outside"),
        (lambda path: soundfile.write(path, noise(16000) * np.nan, 16000, "FLOAT"), "NaN"),
        (lambda path: soundfile.write(path, noise(16000), 16000, "G721_32"), "a codec that cannot be read"),
        (silent_video, "no audio track"),
    ],
)
def test_an_unusable_file_is_named_with_the_cause(tmp_path, make, message):
    make(tmp_path / "a.wav")
    with pytest.raises(AacError, match=f"a.wav: .*{message}"):
        read_audio(tmp_path / "a.wav", 16000)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_changed_bytes_give_samples_or_a_message(tmp_path, suffix):
    rng, whole = np.random.default_rng(0), (path := write(tmp_path / f"a.{suffix}", 0.5)).read_bytes()
    for _ in range(12):
        data = bytearray(whole)
        for place in rng.integers(rng.choice([64, 512, len(data)]), size=3):
            data[place] = rng.integers(256)
        path.write_bytes(data)
        try:
            assert np.isfinite(read_audio(path, 16000)).all()
        except AacError as error:
            assert str(error).startswith(str(path))


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "real.mp3")
    for playlist in (
        "ffconcat version 1.0\nfile real.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nreal.mp3\n#EXT-X-ENDLIST\n",
    ):
        (tmp_path / "a.mp3").write_text(playlist)
        with pytest.raises(AacError, match="a.mp3: damaged, or not WAV"):
            read_audio(tmp_path / "a.mp3", 16000)


def test_hours_in_a_small_file_are_decoded_only_up_to_the_limit(tmp_path, monkeypatch):
    path = encode(tmp_path / "a.flac", [np.zeros(3600_000, np.float32)] * 3, 1000, piped=True)
    decoded, block = [], track._samples
    monkeypatch.setattr(track, "_samples", lambda frame: decoded.append(frame.samples) or block(frame))
    with pytest.raises(AacError, match="over the limit of 600 s"):
        read_audio(path, 16000)
    assert sum(decoded) < 610_000


def test_channels_in_opposite_phase_give_one_of_them(tmp_path):
    left = sweep(1)
    soundfile.write(path := tmp_path / "a.wav", np.stack([left, -1.01 * left], axis=1), RATE, "FLOAT")
    reading = read_clip(clip(path), RATE)
    np.testing.assert_array_equal(reading.wave, left)
    assert reading.remarks == (
        f"{path}: its channels are in opposite phase and would cancel, so only channel 0 is used.",
    )
    for samples in noise(RATE, 2), noise(RATE, 32), np.zeros((RATE, 2)):
        soundfile.write(path, samples, RATE)
        assert read_clip(clip(path), RATE).remarks == ()


def test_a_segment_may_have_an_open_end_a_channel_or_overshoot(tmp_path):
    samples = noise(3 * RATE, 2).astype(np.float32)
    soundfile.write(path := tmp_path / "a.wav", samples, RATE, "FLOAT")
    np.testing.assert_array_equal(read_clip(clip(path, span=(2, -1), channel=1), RATE).wave, samples[2 * RATE :, 1])
    assert clip_seconds(clip(path, span=(2, -1))) == 1
    assert read_clip(clip(path, span=(2, 3.5)), RATE).remarks == ()
    assert "(segment utt1): ends 0.6 s after" in read_clip(clip(path, span=(2, 3.6)), RATE).remarks[0]
    with pytest.raises(AacError, match="utt1.*starts at 9 s, after"):
        read_clip(clip(path, span=(9, 10)), RATE)
    with pytest.raises(AacError, match="utt1.*no channel 2"):
        read_clip(clip(path, span=(0, 1), channel=2), RATE)


@pytest.mark.parametrize("suffix", [suffix for suffix in SUFFIXES if suffix not in ("wma", "ts", "mpg", "ac3", "eac3")])
def test_segments_in_any_order_are_their_part_of_the_whole_at_no_quadratic_cost(tmp_path, suffix, monkeypatch):
    whole = read_audio(path := write(tmp_path / f"a.{suffix}", 12), RATE)
    decoded, opened = [], []
    monkeypatch.setattr(track, "_samples", spy(track._samples, decoded))
    monkeypatch.setattr(av, "open", spy(av.open, opened))
    for start in [*range(2, 12, 2)][::-1]:
        wave = read_audio(path, RATE, (start, start + 2))
        # WebM's timestamps are whole milliseconds.
        shifts = range(-48, 49) if suffix in ("webm", "flv") else [0]
        errors = [np.abs(wave[99:9999] - whole[start * RATE + shift :][99:9999]).max() for shift in shifts]
        assert min(errors) < 0.01 and len(wave) == pytest.approx(2 * RATE, abs=max(shifts))
    assert sum(frame.samples for frame in decoded) < 13 * RATE and len(opened) == 1


def spy(function, calls):
    return lambda first, *more, **named: calls.append(first) or function(first, *more, **named)


@pytest.mark.parametrize("write_function", [None, "soundfile"])
def test_audio_in_an_ark_is_read_at_its_offset(tmp_path, write_function):
    waves = {key: (noise(frames)[:, 0] * 32768).astype(np.int16) for key, frames in [("a", 16000), ("b", 9000)]}
    entries = {key: (16000, wave) for key, wave in waves.items()}
    kaldiio.save_ark(
        str(tmp_path / "wav.ark"),
        entries,
        str(tmp_path / "wav.scp"),
        write_function=write_function,
        write_kwargs={"format": "flac"},
    )
    for entry, wave in zip(read_data_dir(tmp_path), waves.values(), strict=True):
        reading = read_clip(entry, 16000)
        np.testing.assert_array_equal(reading.wave, wave / 32768)
        assert not reading.is_plain
    with pytest.raises(AacError, match="wav.ark:5: no audio begins"):
        read_clip(clip(tmp_path / "wav.ark", offset=5), 16000)


def test_ffmpeg_is_not_imported_until_a_file_is_decoded():
    script = "import sys, espnet2_aac.audio.clips; print('av' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "False\n"


def test_a_gsm_wav_that_counts_its_padding_as_sox_does_is_read_whole(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", sweep(1, 8000), 8000, "GSM610")
    data = bytearray(path.read_bytes())
    start = data.index(b"data") + 8
    assert len(data) - start == 25 * 65 + 1
    struct.pack_into("<I", data, start - 4, len(data) - start)
    (padded := tmp_path / "b.wav").write_bytes(data)
    np.testing.assert_array_equal(read_audio(padded, 8000), read_audio(path, 8000))
