import csv
import hashlib
import io
import shutil
import zipfile

import py7zr
import pytest

from espnet2_aac.corpora.audiocaps import prepare_audiocaps
from espnet2_aac.corpora.clotho import REMOTES, download_clotho, prepare_clotho, survey_clotho
from espnet2_aac.corpora.esc10 import download_esc10, prepare_esc10, survey_esc10
from espnet2_aac.data.datadir import read_data_dir, read_entries, read_mapping, read_notes
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained.download import Remote
from test.support.media import duration
from test.support.servers import Files, serve
from test.support.tiny import write_noise

SPLITS = ("development", "validation", "evaluation")
NAMES = (" a b.wav", "a_b.wav", "c, #1 & (2).wav")


def small_clotho(root, audio="{}", tables="."):
    (root / tables).mkdir(parents=True, exist_ok=True)
    for split in SPLITS:
        with (root / tables / f"clotho_captions_{split}.csv").open("w") as stream:
            csv.writer(stream).writerows(
                [("file_name", "caption_1", "caption_2"), *((n, "Rain", split) for n in NAMES)]
            )
        for name in NAMES:
            write_noise(root / audio.format(split) / name, 0.3)
    return root


@pytest.mark.parametrize(
    ("audio", "tables"),
    [("{}", "."), ("clotho_audio_{}", "."), ("CLOTHO_v2.1/clotho_audio_files/{}", "CLOTHO_v2.1/clotho_csv_files")],
)
def test_clotho_is_found_in_its_usual_layouts_and_without_its_test_split(tmp_path, audio, tables):
    assert prepare_clotho(small_clotho(tmp_path / "c", audio, tables), tmp_path) == {f"clotho_{s}": 3 for s in SPLITS}
    assert sorted(clip.name for clip in read_data_dir(tmp_path / "clotho_validation")) == sorted(NAMES)
    assert read_notes(tmp_path / "clotho_validation") == ["Clotho validation has 3 clips here, not 1,045."]


def test_a_missing_clip_is_named_with_its_line_and_the_closest_file(tmp_path):
    root = small_clotho(tmp_path / "c")
    (root / "validation" / NAMES[2]).rename(root / "validation" / "c, #1 & (3).wav")
    with pytest.raises(AacError, match=r"validation.csv, line 4: no audio file 'c, #1 & \(2\).wav' .*closest: 'c, #1"):
        prepare_clotho(root, tmp_path / "data")
    assert len(survey_clotho(root, downloading=False).problems) == 1
    assert not (tmp_path / "data").exists()


def test_clotho_is_fetched_resumed_and_unpacked_from_7z_archives(tmp_path):
    source, files = small_clotho(tmp_path / "source"), {}
    for split in SPLITS:
        with py7zr.SevenZipFile(source / f"clotho_audio_{split}.7z", "w") as archive:
            archive.writeall(source / split, split)
    files = {path.name: path.read_bytes() for path in source.glob("clotho_*")}
    (root := tmp_path / "downloads").mkdir()
    (root / "clotho_audio_validation.7z.part").write_bytes(files["clotho_audio_validation.7z"][:999])
    with serve(server := Files(files)) as address:
        remotes = {n: Remote(f"{address}/{n}", f"md5:{hashlib.md5(files.get(n, b'')).hexdigest()}") for n in REMOTES}
        download_clotho(root, remotes)
        assert 999 in server.offsets
        assert prepare_clotho(root, tmp_path / "data") == {f"clotho_{split}": 3 for split in SPLITS}
        assert (root / "clotho_audio_validation/validation" / NAMES[0]).read_bytes() == (
            source / "validation" / NAMES[0]
        ).read_bytes()

        files["clotho_audio_development.7z"] += b"x"
        with pytest.raises(AacError, match=r"clotho_audio_development\.7z: wrong md5"):
            download_clotho(tmp_path / "again", remotes)


def test_the_checksums_are_those_of_the_published_tables(shared):
    for name in (name for name in REMOTES if name.endswith(".csv")):
        assert (
            REMOTES[name].checksum == f"md5:{hashlib.md5((shared / 'clotho_tables' / name).read_bytes()).hexdigest()}"
        )


@pytest.mark.slow
def test_the_complete_tables_give_the_known_counts_and_distinct_ids(shared, tmp_path):
    clotho = shutil.copytree(shared / "clotho_tables", tmp_path / "clotho", copy_function=shutil.copyfile)
    clotho.chmod(0o755)
    names = {}
    for split in *SPLITS, "test":
        table = clotho / ("clotho_metadata_test.csv" if split == "test" else f"clotho_captions_{split}.csv")
        with table.open(encoding="latin-1" if split == "test" else "utf-8") as stream:
            names[split] = [
                row["file_name"] for row in csv.DictReader(stream, delimiter=";" if split == "test" else ",")
            ]
        (clotho / split).mkdir()
        for name in names[split]:
            (clotho / split / name).touch()
    (audio := tmp_path / "audiocaps" / "audio").mkdir(parents=True)
    shutil.copyfile(shared / "audiocaps_tables/train.csv", audio.parent / "train.csv")
    with (audio.parent / "train.csv").open() as stream:
        for number, row in enumerate(csv.DictReader(stream)):
            (
                audio
                / ("{youtube_id}.wav", "Y{youtube_id}.wav", "{youtube_id}_{start_time}.flac")[number % 3].format(**row)
            ).touch()

    counts = prepare_clotho(clotho, tmp_path / "data") | prepare_audiocaps(audio.parent, tmp_path / "data")
    assert list(counts.values()) == [3839, 1045, 1045, 1043, 38152]
    sets = {name: read_data_dir(tmp_path / "data" / name) for name in counts}
    assert len({clip.id for clips in sets.values() for clip in clips}) == sum(counts.values())
    for split, expected in names.items():
        assert sorted(clip.name for clip in sets[f"clotho_{split}"]) == sorted(expected)
        assert {len(clip.captions) for clip in sets[f"clotho_{split}"]} == {0 if split == "test" else 5}


def test_audiocaps_counts_missing_clips_and_drops_short_captions(tmp_path, cli):
    rows = ["1,-a,30,one two three four five six", "2,b,0,one two three four five", "3,c,0,one two three four five six"]
    (tmp_path / "train.csv").write_text("\n".join(["audiocap_id,youtube_id,start_time,caption", *rows]))
    for name in "Y-a.wav", "b.wav", "z.wav":
        (tmp_path / name).touch()
    log = cli("prepare", "audiocaps", tmp_path, tmp_path / "data").err
    assert "audiocaps_train: 1 clips" in log and "1 audio file(s) that the table does not list: 'z.wav'" in log
    assert "lacks the audio of 1 clips" in read_notes(tmp_path / "data/audiocaps_train")[0]


def test_a_table_and_a_folder_become_a_data_directory(tmp_path, cli):
    for name in "dog.wav", "sub/rain $(x).mp3", "unlisted.wav":
        write_noise(tmp_path / "my audio" / name)
    (tmp_path / "t.csv").write_text("File;Caption\ndog;A dog\nsub/rain $(x).mp3;Rain\ndog;It barks\n")
    cli("prepare", "table", tmp_path / "t.csv", tmp_path / "my audio", tmp_path / "data")
    clips = {clip.name: clip.captions for clip in read_data_dir(tmp_path / "data")}
    assert clips == {"dog.wav": ("A dog", "It barks"), "sub/rain $(x).mp3": ("Rain",)}


def test_esc10_is_fetched_once_and_found_inside_the_archives_top_folder(tmp_path):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for number in range(400):
            archive.writestr(f"ESC-10-553c8f1743/{number % 10 + 1:03d} - Sound/{number % 5 + 1}-{number}-A.ogg", "")
    with serve(Files({"esc.zip": data.getvalue()})) as address:
        download_esc10(tmp_path / "esc10", remote := Remote(f"{address}/esc.zip", None))
    download_esc10(tmp_path / "esc10", remote)
    assert survey_esc10(tmp_path / "esc10", downloading=False).problems == []
    assert [path.name for path in tmp_path.iterdir()] == ["esc10"]


@pytest.mark.slow
def test_no_esc10_recording_crosses_the_folds_and_every_caption_names_its_sounds(shared, tmp_path):
    counts = prepare_esc10(shared / "esc10", tmp_path)
    nouns = {"dog", "rain", "waves", "baby", "clock", "sneeze", "helicopter", "chainsaw", "rooster", "fire"}
    for name, folds in zip(counts, ("123", "4", "5"), strict=True):
        sources = {source for _, source, _ in read_entries(tmp_path / name / "sources")}
        assert {source[0] for source in sources} == set(folds) and len(sources) == 80 * len(folds)
        scenes = read_mapping(tmp_path / name / "sounds")
        for clip in read_data_dir(tmp_path / name):
            kind, *present = scenes[clip.id].split()
            assert all(nouns.intersection(caption.split()) == set(present) for caption in clip.captions)
            assert duration(clip.path) > (7 if kind == "in_a_row" else 3)
