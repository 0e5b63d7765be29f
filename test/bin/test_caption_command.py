"""What `espnet2-aac caption` takes as audio, and what it writes."""

import csv
import io
import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from espnet2_aac import Captioner
from espnet2_aac.errors import AacError
from espnet2_aac.inference.pipeline import Pipeline
from test.support.media import dither, encode, sweep, write_video
from test.support.subtitles import read_subtitles
from test.support.tiny import ROOT, noise, write_noise

MODEL = "--model", ROOT / "test/samples/v1/exp/tiny/model.zip", "--allow-import", "--method", "beam"


def test_a_folder_and_standard_input_give_one_line_a_file_whatever_its_name(tmp_path, cli, monkeypatch):
    path = encode(tmp_path / "a\tb\nc.opus", [sweep(1)])
    (tmp_path / "notes.txt").touch()
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=SimpleNamespace(read=io.BytesIO(path.read_bytes()).read)))
    outcome = cli("caption", *MODEL, tmp_path, "-")
    (name, caption), piped = (line.split("\t") for line in outcome.out.splitlines())
    assert (name, piped) == (f"{tmp_path}/a\\tb\\nc.opus", ["-", caption])
    assert "passed over 1 file(s) without a suffix of audio: 'notes.txt'" in outcome.err


def test_each_model_of_an_ensemble_is_used(tmp_path, cli, monkeypatch):
    sizes, load = [], Pipeline.load
    monkeypatch.setattr(Pipeline, "load", lambda self: sizes.append(len(self.cards)) or load(self))
    path, more = write_noise(tmp_path / "a.wav"), ("--ensemble", MODEL[1]) * 2
    assert cli("caption", *MODEL, *more, path).out == cli("caption", *MODEL, path).out and sizes == [3, 1]


@pytest.fixture
def loudness(monkeypatch):
    """The model's best caption becomes `loud` or `soft`, by the sound that it was given."""

    def call(self, sounds, *more, real=Pipeline.__call__, **named):
        levels = [sound.at(16000).std() for sound in sounds]
        if any(level > 0.5 for level in levels):
            raise AacError("it is too loud")
        lists = real(self, sounds, *more, **named)
        return [
            [replace(c[0], text="loud" if level > 0.05 else "soft")] for c, level in zip(lists, levels, strict=True)
        ]

    monkeypatch.setattr(Pipeline, "__call__", call)


def write_levels(path, *levels):
    """A second of noise at each level, in tenths."""
    soundfile.write(path, np.concatenate([level * noise(1) for level in levels]), 16000)
    return path


def test_a_window_sets_the_length_of_each_line(tmp_path, cli, loudness):
    path = write_levels(tmp_path / "a.wav", 1, 0.1, 0)
    outcome = cli("caption", *MODEL, "--window", 1.2, path)
    assert outcome.out == f"{path}\t0.0-1.0 s\tloud\n{path}\t1.0-2.0 s\tsoft\n{path}\t2.0-3.0 s\t\n"


@pytest.mark.parametrize("suffix", ["srt", "vtt"])
def test_subtitles_merge_equal_neighbours_and_leave_out_silence(tmp_path, cli, loudness, suffix):
    path = write_levels(tmp_path / "a b.wav", 1, 1, 0.1, 0, 0.1, 0.003, 1)
    options = *MODEL, "--window", 1, "--format", suffix
    (printed := tmp_path / f"out.{suffix}").write_text(cli("caption", *options, path).out)
    assert read_subtitles(printed) == [(0, 2, "loud"), (2, 3, "soft"), (4, 6, "soft"), (6, 7, "loud")]

    silent = encode(tmp_path / "silent.opus", [np.zeros(96000, np.float32)])
    outcome = cli("caption", *options, "--output-dir", tmp_path / "out", silent, path)
    assert (tmp_path / f"out/a b.{suffix}").read_text() == printed.read_text() and not outcome.out
    assert "-->" not in (tmp_path / f"out/silent.{suffix}").read_text() and "silent.opus: is silent" in outcome.err


def test_subtitles_that_a_person_typed_or_edited_are_never_replaced(tmp_path, cli, monkeypatch):
    words = "caption", *MODEL, "--format", "srt", "--output-dir", tmp_path, write_noise(tmp_path / "a.wav", 2)
    cli(*words)
    first = (subtitles := tmp_path / "a.srt").read_text()
    cli(*words, "--window", 1, "--seed", 1)
    subtitles.write_text(typed := first + "2\n00:00:02,000 --> 00:00:03,000\nmy own words\n")
    monkeypatch.setattr(Pipeline, "load", None)  # so the refusal comes before the work
    assert "a.srt: the file exists" in cli(*words, succeeds=False).err and subtitles.read_text() == typed


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("lines", "s.wav\t\n"),
        ("json", '{"file": "s.wav", "start": 0.0, "end": 1.0, "caption": "", "candidates": []}\n'),
        ("csv", "file_name,caption_predicted\ns.wav,\n"),
        ("kaldi", "s\n"),
        ("srt", ""),
    ],
)
def test_dithered_silence_gets_no_caption_in_any_format(tmp_path, cli, monkeypatch, form, expected):
    monkeypatch.chdir(tmp_path)
    soundfile.write("s.wav", dither(1), 16000)
    assert cli("caption", *MODEL, "--format", form, "s.wav").out.replace("\r", "") == expected


def test_the_chosen_track_is_captioned_at_the_times_that_a_player_shows(tmp_path, cli, loudness):
    path = write_video(tmp_path / "a.mkv", {0: noise(2) / 10}, {6: noise(2)}, codec="pcm_s16le", default=1)
    (printed := tmp_path / "a.srt").write_text(cli("caption", *MODEL, "--format", "srt", path).out)
    assert read_subtitles(printed) == [(6, 8, "loud")]
    assert cli("caption", *MODEL, path).out == f"{path}\t6.0-8.0 s\tloud\n"
    assert cli("caption", *MODEL, path, "--track", 0).out == f"{path}\tsoft\n"
    (tmp_path / "wav.scp").write_text(f"rec {path}\n")
    (tmp_path / "segments").write_text("early rec 0 2\nlate rec 6 8\n")
    assert cli("caption", *MODEL, "--format", "kaldi", tmp_path / "wav.scp").out == "early\nlate loud\n"


def test_per_file_gives_a_long_file_one_row_under_its_name(tmp_path, cli):
    path = write_levels(tmp_path / "a.wav", 0, 1, 0.1)
    rows = cli("caption", *MODEL, "--format", "csv", "--window", 1, "--per-file", path).out.splitlines()
    [best, *_] = Captioner.from_pretrained(MODEL[1], method="beam", allow_import=True)(path, window=1)
    assert rows[1:] == [f"a.wav,{best.text}"] and best.text


def test_a_failure_in_a_batch_is_that_of_its_own_file(tmp_path, cli, loudness):
    for name, level in {"a": 1, "b": 9, "d": 0.1, "e": 1, "f": 0.1, "g": 1}.items():
        write_levels(tmp_path / f"{name}.wav", level)
    (tmp_path / "c.wav").write_text("no audio")
    outcome = cli("caption", *MODEL, "--format", "kaldi", tmp_path, succeeds=False)
    assert outcome.out == "a loud\nd soft\ne loud\nf soft\ng loud\n"
    first, second = outcome.err.splitlines()
    assert first.endswith("b.wav: it is too loud") and "c.wav: damaged" in second


def test_the_csv_holds_no_formula_and_is_scored_as_it_is(tmp_path, cli, loudness):
    (tmp_path / "audio/sub").mkdir(parents=True)
    for name, level in {"=1+1.wav": 1, 'sub/a, "b".wav': 0.1}.items():
        write_levels(tmp_path / "audio" / name, level)
    (tmp_path / "system.csv").write_text(table := cli("caption", *MODEL, "--format", "csv", tmp_path / "audio").out)
    rows = [["file_name", "caption_predicted"], ["./=1+1.wav", "loud"], ['sub/a, "b".wav', "soft"]]
    assert list(csv.reader(io.StringIO(table))) == rows
    (tmp_path / "references.csv").write_text('file_name,caption\n=1+1.wav,loud\n"sub/a, ""b"".wav",soft\n')
    files = "--candidates", tmp_path / "system.csv", "--references", tmp_path / "references.csv"
    assert json.loads(cli("score", *files, "--metrics", "bleu_1", "--json").out)["bleu_1"] == pytest.approx(1)


def test_a_wav_scp_gives_its_ids_and_its_segments(tmp_path, cli, loudness):
    (scp := tmp_path / "wav.scp").write_text(f"rec {write_levels(tmp_path / 'a b.wav', 1, 0.1, 1)}\n")
    assert cli("caption", *MODEL, scp).out == "rec\tloud\n"
    outcome = cli("caption", *MODEL, scp, "--format", "csv", "--window", 2)
    assert outcome.out.splitlines()[1:] == ['"a b.wav#t=0.00,1.50",loud', '"a b.wav#t=1.50,3.00",loud']
    (tmp_path / "segments").write_text("s1 rec 0 1\ns2 rec 1 -1\n")
    expected = "s1 loud\ns2-0000000-0000100 soft\ns2-0000100-0000200 loud\n"
    assert cli("caption", *MODEL, scp, "--format", "kaldi", "--window", 1).out == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.wav --window 0.1", "at least 0.4 s"),
        ("a.wav --window nan", "at least 0.4 s"),
        ("a.wav --window 1e6", "over this model's limit of"),
        ("a.wav sub --format srt", "For these 2, name an --output-dir"),
        ("a.wav --output-dir out", "is for subtitles"),
        ("a.wav sub --format vtt --output-dir out", "a.wav and sub/a.wav would both be written as 'a.vtt'"),
        ("a.wav sub --format csv", "would both be written as 'a.wav'"),
        ("a.wav --json --format csv", "not allowed with"),
        ("list.scp", "must have the name wav.scp"),
        ("wav.scp", "a shell pipe, which is never run"),
    ],
)
def test_what_cannot_be_written_is_refused_before_any_caption(tmp_path, cli, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(write_noise(tmp_path / "sub/a.wav"), tmp_path)
    for name in "wav.scp", "list.scp":
        (tmp_path / name).write_text("a cat a.wav |\n")
    outcome = cli("caption", *MODEL, *words.split(), succeeds=False)
    assert message in outcome.err and not outcome.out
