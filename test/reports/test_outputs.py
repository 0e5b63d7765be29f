"""`compare` and `report` replace only what they wrote, and a submission has each name byte for byte."""

import zipfile

import pytest

from espnet2_aac.data.captions import format_candidates
from espnet2_aac.reports.submission import System, write_submission
from test.support.tiny import ROOT


def test_compare_does_not_overwrite_a_decodings_captions(runs, cli, tmp_path):
    before = (captions := runs.add("a") / "captions.csv").read_bytes()
    refusal = cli("compare", runs.folder, "--latex", tmp_path / "t.tex", "--csv", captions, succeeds=False)
    assert str(captions) in refusal.err and captions.read_bytes() == before and not (tmp_path / "t.tex").exists()


@pytest.mark.parametrize(
    ("command", "option", "name"),
    [
        ("compare", "--csv", "t.csv"),
        ("compare", "--latex", "t.tex"),
        ("compare", "--plot", "t.svg"),
        ("report", "-o", "r.html"),
    ],
)
def test_an_output_is_replaced_until_a_person_edits_it(runs, cli, tmp_path, command, option, name):
    path = tmp_path / name
    cli(command, runs.add("a"), option, path)
    cli(command, other := runs.add("b"), option, path)
    assert "b/decode" in path.read_text()
    path.write_text(edited := path.read_text() + "my note")
    assert str(path) in cli(command, other, option, path, succeeds=False).err and path.read_text() == edited


def test_copied_audio_does_not_replace_a_recording(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "test/samples/v1")
    cli("report", ".", "--copy-audio", "-o", tmp_path / "r.html")
    first, second = sorted((tmp_path / "r_audio").iterdir())
    first.unlink(), second.write_text("my recording")
    assert str(second) in cli("report", ".", "--copy-audio", "-o", tmp_path / "r.html", succeeds=False).err
    assert second.read_text() == "my recording" and not first.exists()


def test_a_submission_has_the_raw_names_and_captions_that_a_decoding_escapes(tmp_path, warnings):
    rows = [("=a.wav", "a dog"), ("=A.wav", "rain"), ("-1.wav", "- wind"), (" b.wav", "a bell")]
    (tmp_path / "captions.csv").write_text(format_candidates(rows))
    system = System("a", tmp_path / "captions.csv", {"system": {"cautions": ["A leak."]}}, 1, 1)
    write_submission(tmp_path / "s.zip", "A_B_task6", [system], [name for name, _ in rows], None, None)
    packed = zipfile.ZipFile(tmp_path / "s.zip").read("task6/A_B_task6_1/A_B_task6_1.output.csv").decode()
    assert packed.splitlines() == ["file_name,caption_predicted", *map(",".join, rows)]
    assert any("A leak." in message for message in warnings)
