"""Audio is read at the times at which a player plays it, from the track that a player chooses."""

import av
import numpy as np
import pytest

from espnet2_aac.audio.clips import read_audio
from espnet2_aac.audio.windows import audio_windows
from espnet2_aac.errors import AacError
from test.support.media import sweep, write_video

RATE = 16000
TONE = sweep(2, RATE)
CONTAINERS = [("mp4", "aac"), ("mkv", "flac"), ("flv", "aac"), ("ts", "aac"), ("mpg", "mp2")]


def spans(path, **options):
    return [pytest.approx((window.start, window.end), abs=0.3) for window in audio_windows(path, 30, **options)]


def level(path, start):
    return read_audio(path, RATE, (start, start + 0.5)).std()


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
def test_a_late_start_and_a_gap_keep_their_times(tmp_path, suffix, codec):
    path = write_video(tmp_path / f"a.{suffix}", {6: TONE, 11: TONE / 2}, codec=codec)
    assert spans(path) == [(6, 8), (11, 13)]
    found = [level(path, start) for start in (12, 1, 9, 7)]
    assert found == pytest.approx([TONE.std() / 2, 0, 0, TONE.std()], abs=0.02)
    assert len(read_audio(path, RATE)) / RATE == pytest.approx(4, abs=0.2)


def test_the_first_page_of_late_vorbis_is_not_played_at_the_start(tmp_path):
    with av.open(str(path := tmp_path / "radio.ogg"), "w") as container:
        stream = container.add_stream("vorbis", 44100, {"strict": "experimental"})
        frame = av.AudioFrame.from_ndarray(np.stack([sweep(3, 44100)] * 2), "fltp", "stereo")
        frame.sample_rate, frame.pts = 44100, 600 * 44100
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert spans(path) == [(0, 3)]


@pytest.mark.parametrize("suffix", ["ts", "flv"])
def test_the_clock_of_a_broadcast_counts_from_its_first_picture(tmp_path, suffix):
    assert spans(write_video(tmp_path / f"a.{suffix}", {3: TONE}, clock=5000)) == [(3, 5)]


def test_joined_broadcasts_follow_each_other(tmp_path):
    first, second = (write_video(tmp_path / f"{gain}.ts", {0: TONE / gain}).read_bytes() for gain in (1, 2))
    (path := tmp_path / "joined.ts").write_bytes(first + second)
    assert spans(path) == [(0, 4.2)]
    assert [level(path, 3), level(path, 1.2)] == pytest.approx([TONE.std() / 2, TONE.std()], abs=0.02)


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
def test_priming_is_no_offset_so_an_ordinary_video_gives_exactly_its_decoded_samples(tmp_path, suffix, codec):
    path = write_video(tmp_path / f"a.{suffix}", {0: TONE}, codec=codec)
    with av.open(str(path)) as container:
        decoded = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    [window] = audio_windows(path, 30)
    assert window.is_whole
    np.testing.assert_array_equal(window.wave, decoded if decoded.dtype.kind == "f" else decoded / 2**15)


def test_a_short_dropout_is_silence_within_a_window_and_a_short_sound_takes_in_some_gap(tmp_path):
    path = write_video(tmp_path / "a.mkv", {0: TONE, 2.5: TONE, 9: TONE[:1600]}, codec="mp2")
    assert spans(path) == [(0, 4.5), (8.9, 9.1)]


@pytest.mark.parametrize("suffix", ["mkv", "mp4"])
def test_the_default_track_is_read_unless_another_is_named(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", {0: TONE}, {3: TONE}, default=1)
    assert [spans(path, track=track) for track in (None, 1, 0)] == [[(3, 5)], [(3, 5)], [(0, 2)]]
    for missing in 2, -1, "1":
        with pytest.raises(AacError, match="has no audio track .*; it has 2, counted from 0"):
            spans(path, track=missing)
