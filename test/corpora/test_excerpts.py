"""Tables whose rows describe a part of a recording."""

import json

import pytest

from espnet2_aac.data.captions import read_candidates, read_references
from espnet2_aac.data.datadir import read_data_dir
from test.support.tiny import write_noise

TWO_EXCERPTS = {
    "walk.wav#t=0.00,1.50": ((0, 1.5), ("steps",)),
    "walk.wav#t=1.50,3.00": ((1.5, 3), ("a door",)),
}


@pytest.fixture
def prepare(tmp_path, cli):
    write_noise(tmp_path / "audio/walk.wav", 3.0)

    def run(text, succeeds=True):
        (tmp_path / "t.csv").write_text(text)
        outcome = cli("prepare", "table", tmp_path / "t.csv", tmp_path / "audio", tmp_path / "set", succeeds=succeeds)
        return read_data_dir(tmp_path / "set") if succeeds else outcome.err

    return run


def two_rows(columns, first, second):
    return f"file_name;{columns};caption\nwalk.wav;{first};steps\nwalk.wav;{second};a door\n"


def by_name(clips):
    return {clip.name: (clip.span, clip.captions) for clip in clips}


@pytest.mark.parametrize(
    "text",
    [
        two_rows("start_time;end_time", "0;1.5", "1.5;3"),
        two_rows("Start;End;duration", "0;1,5;3", "1,5;3,0;3"),
        two_rows("onset;offset", "0.0;1.5", "1.5E+00;3"),
        two_rows("offset;duration", "0;1.5", "1.5;1.5"),
        two_rows("Begin Time (s);End Time (s)", "0;1.5 s", "1.5;3"),
        two_rows("start_ms;endMs", "0;1500", "1500;3000"),
        two_rows("from;to", "0:00;0:01.5", "00:00:01,500;00:00:03,000"),
        "file_name;caption\nwalk.wav#t=0,1.5;steps\nwalk.wav#t=1.50,3.00;a door\n",
    ],
)
def test_two_excerpts_of_a_file_are_two_clips(prepare, text):
    assert by_name(prepare(text)) == TWO_EXCERPTS


def test_whole_files_open_ends_and_repeated_excerpts_may_share_a_table(prepare):
    text = "file_name,start,end,caption\nwalk.wav,,,all\nwalk.wav,1,,the rest\nwalk.wav,1.0,-1,the end\n"
    assert by_name(prepare(text)) == {
        "walk.wav": ((0, -1), ("all",)),
        "walk.wav#t=1.00": ((1, -1), ("the rest", "the end")),
    }


@pytest.mark.parametrize(("column", "first", "second"), [("channel", "0", "1"), ("Channel", "left", "R")])
def test_two_channels_of_a_file_are_two_clips(prepare, column, first, second):
    assert {c.channel: c.captions for c in prepare(two_rows(column, first, second))} == {0: ("steps",), 1: ("a door",)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (two_rows("start", "0", "1.5"), "no column says where an excerpt ends"),
        (two_rows("end", "1", "2"), "no column says where an excerpt starts"),
        (two_rows("start;onset;end", "0;0;1", "1;1;2"), "'start' and 'onset'"),
        (two_rows("start;end", "0;1,500", "1,500;3"), "line 2: '1,500'"),
        (two_rows("start;end", "0;1", "2;1"), "line 3: an excerpt must end after it starts"),
        (two_rows("start;end", "0;1", "soon;2"), "line 3: 'soon'"),
        (two_rows("start;end", "0;1500", "1500;3000"), "line 3: the excerpt does not fit in 'walk.wav'"),
        (two_rows("start_sample;end_sample", "0;800", "800;1600"), "in seconds"),
        (two_rows("channel", "1", "2"), "counts from 0 or from 1"),
        (two_rows("channel", "ch1", "ch2"), "line 3: 'walk.wav' has another 'channel'"),
        (two_rows("time", "0:00-0:01", "0:01-0:03"), "line 3: 'walk.wav' has another 'time'"),
        (two_rows("youtube_id;start_time", "v;0", "v;30"), "line 3: 'walk.wav' has another 'start_time'"),
    ],
)
def test_ambiguous_times_are_refused(prepare, tmp_path, text, message):
    assert message in prepare(text, succeeds=False)
    assert not (tmp_path / "set").exists()


@pytest.mark.parametrize(
    "text",
    [
        two_rows("duration;channel", "3;BBC", "3;BBC"),
        two_rows("start;end", ";", ";"),
        two_rows("youtube_id;start_time", "v;30", "v;30"),
        two_rows("timestamp", "2024-01-05 10:00", "2024-01-06 11:00"),
    ],
)
def test_a_plain_table_keeps_its_ids_and_leaves_no_earlier_segments(prepare, tmp_path, text):
    prepare(two_rows("start;end", "0;1", "1;2"))
    [clip] = prepare(text)
    assert (clip.id, clip.span, clip.captions) == ("walk-2d1ee404a1", None, ("steps", "a door"))
    assert not (tmp_path / "set/segments").exists()


def test_metadata_jsonl_may_hold_excerpts_too(tmp_path, cli):
    write_noise(tmp_path / "walk.wav", 3.0)
    lines = [
        {"file_name": "walk.wav", "start": start, "end": end, "text": text}
        for (start, end), (text,) in TWO_EXCERPTS.values()
    ]
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, lines)))
    cli("prepare", "audiofolder", tmp_path / "metadata.jsonl", tmp_path / "set")
    assert by_name(read_data_dir(tmp_path / "set")) == TWO_EXCERPTS


def test_references_and_candidates_name_an_excerpt_as_the_caption_command_does(tmp_path):
    (table := tmp_path / "t.csv").write_text(two_rows("start_time;end_time", "0;1.5", "1.5;3"))
    for read in read_references, read_candidates:
        assert [(row.name, row.captions) for row in read(table)] == [(n, c) for n, (_, c) in TWO_EXCERPTS.items()]


@pytest.mark.parametrize("columns", ["tmin;tmax", "t0;t1", "in;out", "audio_start;audio_end", "start_pos;stop_pos"])
def test_times_under_other_headings_are_not_dropped(prepare, columns):
    error = prepare(f"file_name;{columns};caption\nwalk.wav;1;2;steps\n", succeeds=False)
    assert "{!r} and {!r} seem to give an excerpt".format(*columns.split(";")) in error
