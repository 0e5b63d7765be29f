"""`prepare` replaces only the tables that it wrote."""

import pytest

from espnet2_aac.data.datadir import read_data_dir


@pytest.fixture
def prepare(tmp_path, cli):
    (tmp_path / "a.wav").touch()

    def run(caption, succeeds=True):
        (tmp_path / "t.csv").write_text(f"file_name,caption\na.wav,{caption}\n")
        return cli("prepare", "table", tmp_path / "t.csv", tmp_path, tmp_path / "set", succeeds=succeeds).err

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("names", [("wav.scp", "text"), ("feats.scp", "text"), ("captions",), ("notes",)])
def test_a_persons_own_directory_is_refused(prepare, tmp_path, names):
    (folder := tmp_path / "set").mkdir()
    for name in names:
        (folder / name).write_text("mine typed by hand\n")
    before = contents(folder)
    assert "did not write" in prepare("rain", succeeds=False)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["captions", "notes", "segments"])
def test_an_edited_directory_is_refused(prepare, tmp_path, name):
    prepare("rain")
    [clip] = read_data_dir(folder := tmp_path / "set")
    (folder / name).write_text(f"{clip.id} {clip.id} 0 1\n")
    before = contents(folder)
    assert repr(name) in prepare("rain", succeeds=False)
    assert contents(folder) == before


def test_an_untouched_directory_follows_its_table_and_a_deleted_file_comes_back(prepare, tmp_path):
    prepare("rain")
    prepare("wind")
    (tmp_path / "set/wav.scp").unlink()
    prepare("wind")
    assert read_data_dir(tmp_path / "set")[0].captions == ("wind",)


def test_a_directory_of_an_earlier_release_is_prepared_again_and_kept_if_it_differed(prepare, tmp_path):
    for caption in "rain", "rain", "wind", "hail":
        (tmp_path / "set/fingerprint.json").unlink(missing_ok=True)
        prepare(caption)
    assert read_data_dir(tmp_path / "set")[0].captions == ("hail",)
    kept = [path.read_text().split()[1] for path in (tmp_path / "set").glob("captions.*")]
    assert sorted(kept) == ["rain", "wind"]


def test_keywords_are_not_written_over_a_persons_own_directory(tmp_path, cli):
    for split in "development", "validation", "evaluation":
        (tmp_path / f"clotho_captions_{split}.csv").write_text("file_name,caption\na.wav,rain\n")
        (tmp_path / f"clotho_metadata_{split}.csv").write_text("file_name,keywords\na.wav,wet\n")
    words = "prepare", "clotho_keywords", tmp_path, tmp_path, "--embedder", "hashed_words"
    cli(*words)
    for text in (captions := tmp_path / "keywords_validation/captions").read_text() + "\n", "mine a dog\n":
        captions.write_text(text)
        assert "did not write" in cli(*words, succeeds=False).err
        assert captions.read_text() == text


@pytest.mark.parametrize("name", ["wav.scp", "segments"])
@pytest.mark.parametrize("prepared_before", [False, True])
def test_scenes_are_not_written_over_a_persons_own_tables(tmp_path, cli, name, prepared_before):
    words = "prepare", "synth", "--scale", "0.01", tmp_path
    if prepared_before:
        cli(*words)
    (table := tmp_path / "synth_train" / name).parent.mkdir(exist_ok=True)
    table.write_text(text := "synth_train-00000 denoised/0.wav\n")
    assert f"did not write {name!r}" in cli(*words, succeeds=False).err
    assert table.read_text() == text
