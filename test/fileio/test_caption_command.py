"""What `espnet2-aac caption` takes as audio."""

import io
import sys
from types import SimpleNamespace

from test.support.media import encode, sweep
from test.support.tiny import ROOT

MODEL = "--model", ROOT / "test/samples/v1/exp/tiny/model.zip", "--allow-import", "--method", "beam"


def test_a_folder_and_standard_input_give_one_line_a_file_whatever_its_name(tmp_path, cli, monkeypatch):
    path = encode(tmp_path / "a\tb\nc.opus", [sweep(1)])
    (tmp_path / "notes.txt").touch()
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=SimpleNamespace(read=io.BytesIO(path.read_bytes()).read)))
    outcome = cli("caption", *MODEL, tmp_path, "-")
    (name, caption), piped = (line.split("\t") for line in outcome.out.splitlines())
    assert (name, piped) == (f"{tmp_path}/a\\tb\\nc.opus", ["-", caption])
    assert "passed over 1 file(s) without a suffix of audio: 'notes.txt'" in outcome.err
