import hashlib
import subprocess

import kaldiio
import numpy as np
import pytest

from espnet2_aac.corpora import clotho_keywords
from espnet2_aac.corpora.clotho import REMOTES
from espnet2_aac.corpora.clotho_keywords import SPLITS, TABLES, prepare_clotho_keywords, read_split
from espnet2_aac.data.datadir import read_data_dir, read_mapping, read_notes
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained.download import Remote
from espnet2_aac.text_models.embedders import HashedWords
from test.support.servers import Files, serve
from test.support.tiny import ROOT
from test.support.work import snapshot

KEYWORDS = {
    "café.wav": "Field-Recording;café;field_recording;",
    " rain.wav": "rain",
    "dog.wav": "dog;bark",
    "b.wav": "b",
}


@pytest.fixture
def tables(tmp_path):
    """As published: the captions in UTF-8, and the metadata in ISO-8859-1."""
    (root := tmp_path / "tables").mkdir()
    for split in SPLITS:
        captions = "".join(f"{name},A sound of {tags[:3]}.,It goes on.\n" for name, tags in KEYWORDS.items())
        (root / f"clotho_captions_{split}.csv").write_text(f"file_name,caption_1,caption_2\n{captions}", "utf-8")
        rows = "".join(f"{name},{tags},Not found\n" for name, tags in reversed(KEYWORDS.items()))
        (root / f"clotho_metadata_{split}.csv").write_text(f"file_name,keywords,sound_id\n{rows}", "ISO-8859-1")
    return root


def test_each_keyword_of_a_clip_is_a_row_of_its_features(tables, tmp_path):
    prepare_clotho_keywords(tables, tmp_path, "hashed_words")
    folder = tmp_path / "keywords_evaluation"
    clips = {clip.name: clip for clip in read_data_dir(folder)}
    assert clips.keys() == KEYWORDS.keys() and clips["dog.wav"].captions == ("A sound of dog.", "It goes on.")
    features = kaldiio.load_scp(str(folder / "feats.scp"))[clips["café.wav"].id]
    np.testing.assert_allclose(features, 10 * HashedWords("cpu")(["field recording", "café"]))
    assert "hears no audio" in read_notes(folder)[0]


def test_preparing_again_writes_only_what_has_changed(tables, tmp_path):
    prepare_clotho_keywords(tables, data := tmp_path / "data", "hashed_words")
    before = snapshot(data / "keywords_development")
    path = tables / "clotho_metadata_validation.csv"
    path.write_bytes(path.read_bytes().replace(b"dog;bark", b"dog;growl"))
    prepare_clotho_keywords(tables, data, "hashed_words")
    assert snapshot(data / "keywords_development") == before
    assert "dog;growl" in read_mapping(data / "keywords_validation/keywords").values()


def test_the_control_gives_the_same_keywords_to_other_clips(tables, tmp_path):
    folder, found = tmp_path / "keywords_evaluation", []
    for shuffle in False, True:
        prepare_clotho_keywords(tables, tmp_path, "hashed_words", shuffle)
        found.append(list(read_mapping(folder / "keywords").values()))
    assert found[0] != found[1] and sorted(found[0]) == sorted(found[1])
    assert "shuffled" in read_notes(folder)[1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"dog.wav,;,", r"validation.csv, line 3: 'dog.wav' has no keyword"),
        (b"b.wav,dog,", r"line 3: 'b.wav' is there twice"),
        (b"dogs.wav,dog,", r"line 4: clotho_metadata_validation.csv has no row for 'dog.wav' \(closest: 'dogs.wav'"),
    ],
)
def test_stage_1_names_a_bad_row(tables, row, message):
    path = tables / "clotho_metadata_validation.csv"
    path.write_bytes(path.read_bytes().replace(b"dog.wav,dog;bark,", row))
    with pytest.raises(AacError, match=message):
        read_split(tables, "validation")
    assert "Set CLOTHO" in clotho_keywords.survey_clotho_keywords(tables, False).problems[0]


def test_only_the_six_tables_are_downloaded(tables, tmp_path):
    files = {path.name: path.read_bytes() for path in tables.iterdir()}
    with serve(Files(files)) as address:
        remotes = {name: Remote(f"{address}/{name}", f"md5:{hashlib.md5(files[name]).hexdigest()}") for name in files}
        clotho_keywords.download_clotho_keywords(tmp_path / "got", remotes)
    assert {path.name: path.read_bytes() for path in (tmp_path / "got").iterdir()} == files


def test_the_published_tables_have_their_checksums_and_keywords_for_every_clip(shared):
    for name in TABLES:
        assert (
            REMOTES[name].checksum == f"md5:{hashlib.md5((shared / 'clotho_tables' / name).read_bytes()).hexdigest()}"
        )
    assert [len(read_split(shared / "clotho_tables", split)) for split in SPLITS] == [3839, 1045, 1045]


@pytest.mark.slow
def test_the_recipe_runs_from_its_tables_to_a_score(tables, tmp_path, monkeypatch):
    monkeypatch.setenv("CLOTHO", str(tables))
    monkeypatch.setenv("KEYWORD_ARGS", "--embedder hashed_words")
    short = ["--aac_args", "--max_epoch 1 --embedder hashed_words", "--finetune_args", "--max_epoch 1"]
    run = [ROOT / "egs2/clotho_keywords/aac1/run.sh", "--workdir", tmp_path, "--metrics", "cider_d", "--nj", "1"]
    subprocess.run([*run, *short], check=True)
    assert "hears no audio" in (tmp_path / "exp/train/RESULTS.md").read_text()
