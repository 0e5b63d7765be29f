"""WavCaps, MACS and metadata.jsonl, each with clips that a validation or test set holds."""

import hashlib
import json

import pytest

from espnet2_aac.bin import download
from espnet2_aac.corpora.held_out import read_held_out
from espnet2_aac.data.datadir import read_data_dir, read_notes
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained.download import Remote
from test.support.servers import Files, serve

DCASE_LIST, DCASE_IDS = "blacklist_clotho.full.v2.csv", b"index,id\r\n0,555\r\n1,Not found\r\n"
MACS = """\
files:
- annotations:
  - annotator_id: 233
    sentence: a person whistling and singing
    tags:
    - adults_talking
  - annotator_id: 105
    sentence: no
    tags: []
  filename: airport-barcelona-0-0-a.wav
- annotations:
  - {annotator_id: 1, sentence: birds sing, tags: [birds_singing]}
  filename: park-lyon-1-1-a.wav
"""


@pytest.fixture
def held_out(tmp_path):
    clotho, audiocaps = tmp_path / "clotho_metadata_evaluation.csv", tmp_path / "test.csv"
    clotho.write_text("file_name,keywords,sound_id\ncafé.wav,a;b,117790\nb.wav,c,Not found\n", "ISO-8859-1")
    audiocaps.write_text("audiocap_id,youtube_id,start_time,caption\n1,-fmOlUlwo_g,20,A dog barks\n")
    return ["--held-out", clotho, audiocaps]


@pytest.fixture(autouse=True)
def github(tmp_path, monkeypatch):
    """The files of a server that stands in for the publisher of DCASE's list."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serve(server := Files({"list": DCASE_IDS})) as address:
        remote = Remote(f"{address}/list", f"sha256:{hashlib.sha256(DCASE_IDS).hexdigest()}")
        monkeypatch.setattr("espnet2_aac.corpora.wavcaps.DCASE_REMOTE", remote, raising=False)
        yield server.files


def touch(folder, *names):
    for path in (folder / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"RIFF")


def captions(folder):
    return {clip.name: clip.captions for clip in read_data_dir(folder)}


def write_wavcaps(root, folder, name, durations):
    data = [{"id": key, "caption": f"It is {key}.", "audio": "wav_path", "duration": s} for key, s in durations.items()]
    (root / "json_files" / folder).mkdir(parents=True, exist_ok=True)
    (root / "json_files" / folder / name).write_text(json.dumps({"num_captions_per_audio": 1, "data": data}))


def test_wavcaps_leaves_out_and_counts_held_out_recordings(tmp_path, cli, held_out):
    root, data = tmp_path / "WavCaps", tmp_path / "data"
    write_wavcaps(root, "FreeSound", "fsd_final.json", {"117790": 5, "17790": 5, "3": 31.5, "4": 5})
    write_wavcaps(root, "AudioSet_SL", "as_final.json", {"Y-fmOlUlwo_g.wav": 10, "YbJgb7tyh6Uk.wav": 10})
    write_wavcaps(root, "SoundBible", "sb_final.json", {"117790": 2, "4": 2})  # its numbers are not Freesound's
    write_wavcaps(root, "BBC_Sound_Effects", "bbc_final.json", {"07012345": 2})
    touch(root / "Zip_files/FreeSound/mnt/fast", "117790.flac", "17790.flac", "3.flac")
    touch(root / "AudioSet_SL_flac", "Y-fmOlUlwo_g.flac", "YbJgb7tyh6Uk.flac")
    touch(root / "Audio/SoundBible", "117790.flac", "4.flac")
    assert "--held-out" in cli("prepare", "wavcaps", root, data, succeeds=False).err
    cli("prepare", "wavcaps", root, data, *held_out)
    assert {path.name: sorted(captions(path)) for path in data.iterdir()} == {
        "wavcaps_freesound": ["17790.flac"],
        "wavcaps_audioset": ["YbJgb7tyh6Uk.flac"],
        "wavcaps_soundbible": ["117790.flac", "4.flac"],
    }
    assert read_notes(data / "wavcaps_freesound") == [
        "wavcaps_freesound: clips from held-out recordings are left out: 1 of clotho_metadata_evaluation.csv, "
        f"0 of test.csv, 0 of {DCASE_LIST}; 1 rows of clotho_metadata_evaluation.csv have no id to compare; "
        f"1 rows of {DCASE_LIST} have no id to compare; 1 clips are over 30 s; 1 clips lack their audio."
    ]
    write_wavcaps(root, "AudioSet_SL", "as_final.json", {"-fmOlUlwo_g": 10})
    assert "entry 1: '-fmOlUlwo_g' is no id" in cli("prepare", "wavcaps", root, data, *held_out, succeeds=False).err


@pytest.fixture
def freesound(tmp_path):
    write_wavcaps(root := tmp_path / "WavCaps", "FreeSound", "fsd_final.json", {"555": 5, "556": 5})
    touch(root / "FreeSound", "555.flac", "556.flac", "557.flac")
    return root


def test_wavcaps_leaves_out_the_recordings_that_dcase_forbids(tmp_path, cli, held_out, freesound):
    assert (
        "1 audio file(s) that the table does not list" in cli("prepare", "wavcaps", freesound, tmp_path, *held_out).err
    )
    assert list(captions(tmp_path / "wavcaps_freesound")) == ["556.flac"]


def test_without_dcases_list_wavcaps_is_refused_until_the_user_brings_it(tmp_path, cli, held_out, freesound, github):
    github.clear()
    assert DCASE_LIST in cli("prepare", "wavcaps", freesound, tmp_path, *held_out, succeeds=False).err
    (freesound / DCASE_LIST).write_bytes(DCASE_IDS)
    cli("prepare", "wavcaps", freesound, tmp_path, *held_out)
    assert list(captions(tmp_path / "wavcaps_freesound")) == ["556.flac"]


def test_stage_1_fetches_dcases_list_or_names_the_problem(tmp_path, cli, capsys, held_out, freesound, github):
    def problems():
        download.main(["--survey", "wavcaps", str(freesound), str(tmp_path)])
        return json.loads(capsys.readouterr().out)["problems"]

    served = github.pop("list")
    assert DCASE_LIST in problems()[0]
    github["list"] = served
    download.main(["wavcaps", str(freesound), str(tmp_path)])
    github.clear()
    assert problems() == []
    cli("prepare", "wavcaps", freesound, tmp_path, *held_out)


def test_macs_has_every_annotators_caption_and_no_held_out_file(tmp_path, cli):
    touch(tmp_path / "MACS/TAU/audio", "airport-barcelona-0-0-a.wav", "park-lyon-1-1-a.wav", "bus-lyon-1-1-a.wav")
    (tmp_path / "MACS/MACS.yaml").write_text(MACS)
    (tmp_path / "mine.csv").write_text("file_name,caption\npark-lyon-1-1-a.wav,birds\n")
    outcome = cli("prepare", "macs", tmp_path / "MACS", tmp_path, "--held-out", tmp_path / "mine.csv")
    assert "1 audio file(s) that the table does not list: 'bus-lyon-1-1-a.wav'" in outcome.err
    assert captions(tmp_path / "macs") == {"airport-barcelona-0-0-a.wav": ("a person whistling and singing", "no")}
    assert "1 of mine.csv" in read_notes(tmp_path / "macs")[0]
    for text, message in (MACS.replace("lyon", "lion"), "entry 2: no audio file"), ("files: [", "not YAML"):
        (tmp_path / "MACS/MACS.yaml").write_text(text)
        assert message in cli("prepare", "macs", tmp_path / "MACS", tmp_path, succeeds=False).err


def test_metadata_jsonl_finds_a_leak_by_key_link_or_name(tmp_path, cli, held_out):
    leaks = {
        "a.wav": {"freesound_id": 117790},
        "b.wav": {"link": "https://freesound.org/people/x/sounds/117790/"},
        "117790__x__radio.wav": {},
        "c.wav": {"youtube_id": "-fmOlUlwo_g"},
        "Y-fmOlUlwo_g.flac": {},
        "-fmOlUlwo_g_20.wav": {},
    }
    lines = [{"file_name": name, "text": "leaked"} | more for name, more in leaks.items()] + [
        {"file_name": "x/d.wav", "captions": ["One.", "Two."], "text": "a title", "sound_id": "Not found"},
        {"file_name": "x/d.wav", "caption": "Three."},
    ]
    touch(tmp_path / "train", *leaks, "x/d.wav")
    (table := tmp_path / "train/metadata.jsonl").write_text("\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    cli("prepare", "audiofolder", table, tmp_path / "mine", *held_out)
    assert captions(tmp_path / "mine") == {"x/d.wav": ("One.", "Two.", "Three.")}
    assert "3 of clotho_metadata_evaluation.csv, 3 of test.csv" in read_notes(tmp_path / "mine")[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"file_name": "a.wav", "label": "dog"}', "line 1: none of the keys"),
        ('{"file_name": "a.wav", "text": 3}', "line 1: a caption must be text"),
        ('{"file_name": "a.wav", "text": null}', "line 1: 'a.wav' has no caption"),
        ('{"file_name": "b.wav", "text": "a dog"}', "line 1: no audio file 'b.wav'"),
        ('{"audio": "a.wav", "text": "a dog"}', "line 1: has no 'file_name'"),
        ("[\n{}]", "line 1: each line must be one whole JSON object"),
    ],
)
def test_a_bad_line_is_named(tmp_path, cli, line, message):
    touch(tmp_path, "a.wav")
    (table := tmp_path / "metadata.jsonl").write_text(line)
    assert message in cli("prepare", "audiofolder", table, tmp_path / "mine", succeeds=False).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("youtube_id\n#NAME?\n", "line 2: '#NAME\\?' is no YouTube id"),
        ("file_name;sound_id\na.wav;117,790\n", "line 2: '117,790' is no Freesound id"),
        ("file_name,sound_id\na.wav,\n", "no row has an id"),
        ("id,index,\n12a,0,\n", "line 2: '12a' is no Freesound id"),
        ("file_name,caption_1\na.wav,A dog\n", "give clotho_metadata_"),
    ],
)
def test_a_held_out_table_that_would_hide_a_leak_is_refused(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(AacError, match=message):
        read_held_out([tmp_path / "a.csv"], by_name=False)


def test_the_published_tables_of_clotho_and_audiocaps_are_read(shared):
    tables = [shared / "clotho_tables/clotho_metadata_evaluation.csv", shared / "audiocaps_tables/test.csv"]
    held_out = read_held_out(tables, by_name=False)
    assert sum(kind == "youtube" for kind, _ in held_out.origins) == 975
    assert held_out.without_id == {tables[0].name: tables[0].read_bytes().count(b",Not found,")}


@pytest.mark.parametrize(
    "origin",
    [
        {"YTID": "-fmOlUlwo_g"},
        {"videoId": "-fmOlUlwo_g"},
        {"Sound ID": 117790},
        {"source": {"url": "https://freesound.org/s/117790/"}},
    ],
)
def test_metadata_jsonl_finds_a_leak_however_its_key_is_spelt(tmp_path, cli, held_out, origin):
    touch(tmp_path, "a.wav", "z.wav")
    lines = [{"file_name": "a.wav", "text": "leaked"} | origin, {"file_name": "z.wav", "text": "kept"}]
    (table := tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, lines)))
    cli("prepare", "audiofolder", table, tmp_path / "mine", *held_out)
    assert list(captions(tmp_path / "mine")) == ["z.wav"]


@pytest.mark.parametrize("corpus", ["macs", "audiofolder"])
def test_a_corpus_in_another_encoding_is_read_once_that_is_named(tmp_path, cli, corpus):
    touch(tmp_path, "a.wav")
    (tmp_path / "MACS.yaml").write_text("files: [{filename: a.wav, annotations: [{sentence: a café}]}]", "cp1252")
    (table := tmp_path / "metadata.jsonl").write_text('{"file_name": "a.wav", "text": "a café"}', "cp1252")
    paths = (tmp_path, tmp_path) if corpus == "macs" else (table, tmp_path / "macs")
    assert "--encoding" in cli("prepare", corpus, *paths, succeeds=False).err
    cli("prepare", corpus, *paths, "--encoding", "cp1252")
    assert captions(tmp_path / "macs") == {"a.wav": ("a café",)}


@pytest.mark.parametrize("corpus", ["audiocaps", "wavcaps"])
def test_stage_1_names_a_corpus_whose_folder_is_not_set(tmp_path, capsys, corpus):
    download.main(["--survey", corpus, "", str(tmp_path)])
    assert corpus.upper() in json.loads(capsys.readouterr().out)["problems"][0]
