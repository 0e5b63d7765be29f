"""A key covers what decides a result, and nothing else."""

import os
import sys

import pytest

from espnet2_aac.cache import keys
from espnet2_aac.cache.keys import component_key, content_digest
from espnet2_aac.model import LOSSES

PLUG_IN = '''
"""A loss term."""
from keyed_helper import SCALE

class Term:
    def __init__(self, table: str = "labels.tsv", more=()):
        self.scale = 2 * SCALE  # a comment
'''


@pytest.fixture
def key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name, text in ("keyed.py", PLUG_IN), ("keyed_helper.py", "SCALE = 1"), ("labels.tsv", "dog"), ("a.txt", "a"):
        (tmp_path / name).write_text(text)
    (tmp_path / "noises").mkdir()
    (tmp_path / "noises/hum.wav").write_text("hum")
    yield lambda: component_key(LOSSES, "keyed:Term", {"more": ["a.txt", {"folder": "noises"}, "/"]})
    del sys.modules["keyed"], sys.modules["keyed_helper"]


@pytest.mark.parametrize(
    ("name", "old", "new", "counts"),
    [
        ("keyed.py", "a comment", "another comment\n\n", False),
        ("keyed.py", "A loss term.", "A better docstring.", False),
        ("keyed.py", "2 * SCALE", "(2*SCALE)", False),
        ("labels.tsv", "dog", "dog", False),
        ("keyed.py", "2 * SCALE", "3 * SCALE", True),
        ("keyed_helper.py", "1", "5", True),
        ("labels.tsv", "dog", "cat", True),
        ("a.txt", "a", "b", True),
        ("noises/hum.wav", "hum", "hiss", True),
    ],
)
def test_a_plug_ins_key_follows_its_code_and_input_files_only(key, tmp_path, name, old, new, counts):
    before, path = key(), tmp_path / name
    path.write_text(path.read_text().replace(old, new))
    assert (key() != before) == counts


def test_a_large_file_is_hashed_again_only_once_it_has_been_written(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_QUICK_TO_HASH", 0)
    (path := tmp_path / "weights").write_text("first")
    first, times = content_digest(path), (path.stat().st_atime_ns, path.stat().st_mtime_ns)
    with monkeypatch.context() as patch:
        patch.setattr(keys, "file_digest", None)
        assert content_digest(path) == first
    path.write_text("other text")
    os.utime(path, ns=times)
    assert content_digest(path) != first


def test_a_folders_digest_follows_linked_subfolders_and_survives_a_loop(tmp_path):
    for name in "noises", "elsewhere":
        (tmp_path / name).mkdir()
        (tmp_path / name / "hum.wav").write_text("hum")
        (tmp_path / name / "loop").symlink_to(tmp_path / "noises")
    (tmp_path / "noises/more").symlink_to(tmp_path / "elsewhere")
    before = content_digest(tmp_path / "noises")
    (tmp_path / "elsewhere/hum.wav").write_text("hiss")
    assert content_digest(tmp_path / "noises") != before
