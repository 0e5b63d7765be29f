"""How a table's rows find their audio."""

import difflib

import pytest

from espnet2_aac.corpora import audiocaps
from espnet2_aac.corpora.audiocaps import prepare_audiocaps
from espnet2_aac.corpora.table import prepare_table
from espnet2_aac.data.datadir import read_data_dir, read_notes
from espnet2_aac.errors import AacError, closest

HEADER = "audiocap_id,youtube_id,start_time,caption\n"
EXCERPTS = [(7, "-abcdefg_10", 30), (8, "Yabcdefghij", 0), (9, "abcdefghijk", 130)]
NAMINGS = [
    "{video}.wav",
    "Y{video}.wav",
    "{video}_{start}.flac",
    "{video}_{start:06d}.wav",
    "{video}_{start_ms}_{end_ms}.wav",
    "train/Y{video}_{start:.3f}_{end:.3f}.wav",
    "train/{number}/audio.wav",
    "{video}.opus",
]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def write_audiocaps(folder, excerpts=EXCERPTS):
    rows = "".join(
        f"{number},{video},{start},this is the sound of clip {number}\n" for number, video, start in excerpts
    )
    (folder / "train.csv").write_text(HEADER + rows)
    return folder / "train.csv"


def captions_by_file(data_dir, audio_dir):
    return {str(clip.path.relative_to(audio_dir)): clip.captions[0] for clip in read_data_dir(data_dir)}


@pytest.mark.parametrize("naming", NAMINGS)
def test_every_naming_of_audiocaps_is_found_by_both_commands(tmp_path, naming):
    expected = {
        naming.format(
            number=number, video=video, start=start, end=start + 10, start_ms=1000 * start, end_ms=1000 * start + 10_000
        ): f"this is the sound of clip {number}"
        for number, video, start in EXCERPTS
    }
    touch(audio := tmp_path / "audio", *expected)
    prepare_table(write_audiocaps(tmp_path), audio, tmp_path / "table")
    prepare_audiocaps(tmp_path, tmp_path)
    for data_dir in tmp_path / "table", tmp_path / "audiocaps_train":
        assert captions_by_file(data_dir, audio) == expected
        assert len({clip.name for clip in read_data_dir(data_dir)}) == 3 and read_notes(data_dir) == []


def test_two_excerpts_of_a_video_stay_apart_and_its_mp4_is_not_preferred(tmp_path):
    touch(tmp_path, "v_0.wav", "v_30.wav", "v_30.webm", "w.wav", "w.mp4", "x_50.wav")
    table = write_audiocaps(tmp_path, [(1, "v", 0), (2, "v", 30), (3, "w", 0)])
    prepare_table(table, tmp_path, tmp_path / "table")
    write_audiocaps(tmp_path, [(1, "v", 0), (2, "v", 30), (3, "w", 0), (4, "x", 10)])
    prepare_audiocaps(tmp_path, tmp_path)
    for data_dir in tmp_path / "table", tmp_path / "audiocaps_train":
        numbers = {name: caption[-1] for name, caption in captions_by_file(data_dir, tmp_path).items()}
        assert numbers == {"v_0.wav": "1", "v_30.wav": "2", "w.wav": "3"}


@pytest.mark.parametrize("rest", ["shuts", "shuts, loudly", "a, b, c, and d"])
def test_a_row_that_is_broken_in_two_is_an_error_in_audiocaps_too(tmp_path, rest):
    touch(tmp_path, "v.wav")
    (tmp_path / "train.csv").write_text(f"{HEADER}1,v,0,an old gate creaks and then\n{rest}\n")
    with pytest.raises(AacError, match="train.csv, line 3: "):
        prepare_audiocaps(tmp_path, tmp_path)


def test_a_table_longer_than_the_first_versions_is_stated_as_the_second(tmp_path, monkeypatch):
    touch(tmp_path, *(f"{video}.wav" for _, video, _ in EXCERPTS))
    write_audiocaps(tmp_path)
    monkeypatch.setattr(audiocaps, "_FIRST_VERSION_CAPTIONS", 2)
    prepare_audiocaps(tmp_path, tmp_path)
    assert "version 2 here, with 3 training captions" in read_notes(tmp_path / "audiocaps_train")[0]


def test_windows_paths_are_found_and_unlisted_files_are_counted(tmp_path, cli):
    touch(audio := tmp_path / "audio", "sub/dog.wav", "1.wav", "2.opus", "3.aiff", "notes.txt")
    (table := tmp_path / "t.csv").write_text("file_name,caption\nsub\\dog.wav,A dog’s bark\n./1.wav,Rain\n", "cp1252")
    outcome = cli("prepare", "table", table, audio, tmp_path / "data", "--encoding", "cp1252")
    assert captions_by_file(tmp_path / "data", audio) == {"sub/dog.wav": "A dog’s bark", "1.wav": "Rain"}
    assert "2 audio file(s) that the table does not list" in outcome.err and "1 other file(s)" in outcome.err
    table.write_text("file_name,caption\n1.wav,Wind\n./1.wav,Rain\n")
    with pytest.raises(AacError, match="line 3: .* name the same file"):
        prepare_table(table, audio, tmp_path / "data")


def test_the_closest_of_very_many_names_is_found_by_comparing_few(monkeypatch):
    compared, compare = [], difflib.get_close_matches
    monkeypatch.setattr(
        difflib, "get_close_matches", lambda w, names, n: compared.extend(names) or compare(w, names, n)
    )
    names = [f"recording_{number:06d}.wav" for number in range(100_000)]
    assert closest("recording 054321.wav", names) == " (closest: 'recording_054321.wav')"
    assert len(compared) < 1000
