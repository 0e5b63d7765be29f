import pytest

from espnet2_aac.inference.subtitles import SUBTITLES, Cue, merged
from test.support.subtitles import read_subtitles


def test_equal_neighbours_merge_but_not_across_a_gap():
    texts = {0: "rain", 1: "rain ", 2: "wind", 3: "rain", 5: "rain", 6: " "}
    assert list(merged(Cue(start, start + 1, text) for start, text in texts.items())) == [
        Cue(0, 2, "rain"),
        Cue(2, 3, "wind"),
        Cue(3, 4, "rain"),
        Cue(5, 6, "rain"),
    ]


@pytest.mark.parametrize("suffix", SUBTITLES)
def test_ffmpeg_reads_hours_of_cues_as_they_were_meant(tmp_path, suffix):
    cues = [Cue(59.9996 * n, 59.9996 * (n + 1), f"Vögel {n}") for n in range(130)]
    (path := tmp_path / f"a.{suffix}").write_text("".join(SUBTITLES[suffix](cues)))
    expected = [(pytest.approx(c.start, abs=6e-4), pytest.approx(c.end, abs=6e-4), c.text) for c in cues]
    assert read_subtitles(path) == expected


@pytest.mark.parametrize(
    ("suffix", "shown"),
    [
        ("srt", "＜i＞a＜/i＞ & ｛b｝ 2 00:00:05.000 --＞ 00:00:06.000 c"),
        ("vtt", r"<i>a</i> & \{{}b} 2 00:00:05.000 --> 00:00:06.000 c"),  # the brace as FFmpeg escapes it
    ],
)
def test_a_caption_stays_the_text_of_one_cue(tmp_path, suffix, shown):
    cue = Cue(0, 1, "<i>a</i> & {b}\n\n2\n00:00:05.000 --> 00:00:06.000\nc")
    (path := tmp_path / f"a.{suffix}").write_text("".join(SUBTITLES[suffix]([cue])))
    assert read_subtitles(path) == [(0, 1, shown)]
