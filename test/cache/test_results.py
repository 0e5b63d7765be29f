"""The cache on toy results: what is current, what is made again, and what is never lost."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pytest

from espnet2_aac.cache.entries import cached_record, write_output
from espnet2_aac.cache.results import State, WholeResult, bring_up_to_date
from espnet2_aac.cache.shards import ShardedResult
from espnet2_aac.cache.stamps import Stamp, read_unchanged
from espnet2_aac.errors import AacError


@dataclass
class Greeting(WholeResult):
    name, stage = "greeting", 3
    root: Path
    text: str
    partial: bool = False
    dies: bool = False

    @property
    def stamp(self):
        return Stamp(self.root, self.name, self.text, ("hello.txt",))

    def is_partial(self):
        return self.partial

    def write(self, device):
        (self.root / "hello.txt").write_text(self.text)
        if self.dies:
            raise KeyboardInterrupt


class Word(NamedTuple):
    id: str


@dataclass(eq=False)
class Repeated(ShardedResult):
    name, stage, fields, shard_size = "repeated", 4, frozenset({"id", "value"}), 2
    root: Path
    words: str
    times: int = 2
    computed: list = field(default_factory=list)

    def __post_init__(self):
        super().__init__(self.root)

    def list_items(self):
        return map(Word, self.words)

    def identify(self, items):
        return self.times, items

    def compute(self, items, payload, device):
        self.computed += [word.id for word in items]
        return [{"id": word.id, "value": word.id * self.times} for word in items]


def made(result):
    return bool(bring_up_to_date(lambda: [result]))


def computed(root, words, times=2):
    found = []
    bring_up_to_date(lambda: [Repeated(root, words, times, found)])
    assert {key: r["value"] for key, r in Repeated(root, words, times).require().items()} == {
        w: w * times for w in words
    }
    return "".join(found)


def test_a_whole_result_is_made_once_for_each_key_and_again_if_its_file_is_gone(tmp_path):
    assert [made(Greeting(tmp_path, text)) for text in ("a", "a", "b", "b")] == [True, False, True, False]
    (tmp_path / "hello.txt").unlink()
    assert made(Greeting(tmp_path, "b")) and not list(tmp_path.glob("*.changed"))


def test_a_crash_leaves_neither_the_old_key_nor_the_new_one_current(tmp_path):
    made(Greeting(tmp_path, "a"))
    with pytest.raises(KeyboardInterrupt):
        made(Greeting(tmp_path, "b", dies=True))
    assert Greeting(tmp_path, "a").state() == Greeting(tmp_path, "b").state() == State.STALE
    with pytest.raises(AacError, match="Run stage 3 first"):
        Greeting(tmp_path, "a").require()


def test_a_partial_result_can_be_used_and_is_tried_again(tmp_path):
    result = Greeting(tmp_path, "a", partial=True)
    assert made(result) and result.state() == State.PARTIAL and made(result)
    result.require()


def test_every_edit_and_a_file_that_was_there_before_are_kept(tmp_path):
    for text in "was here first", "an edit", "another edit":
        (tmp_path / "hello.txt").write_text(text)
        assert made(Greeting(tmp_path, "a"))
    assert {path.name: path.read_text() for path in tmp_path.glob("hello.*")} == {
        "hello.txt": "a",
        "hello.txt.changed": "was here first",
        "hello.txt.2.changed": "an edit",
        "hello.txt.3.changed": "another edit",
    }


def test_only_new_items_are_computed_and_no_shard_of_other_settings_is_deleted(tmp_path):
    assert [computed(tmp_path, words) for words in ("abc", "abc", "bcd", "a")] == ["abc", "", "d", ""]
    assert computed(tmp_path, "abc", times=3) == "abc"
    assert computed(tmp_path, "abcd") == ""


def test_only_a_damaged_shard_is_computed_again(tmp_path):
    computed(tmp_path, "abcd")
    [shard] = (path for path in tmp_path.glob("shards/*.jsonl") if "cc" in path.read_text().replace("crc32", ""))
    shard.write_text(shard.read_text().replace('"cc"', '"xx"'))
    assert computed(tmp_path, "abcd") == "cd"


def test_a_small_entry_is_computed_once_for_each_key(tmp_path):
    values = iter(range(9))
    found = [cached_record("search_cache", tmp_path / "a.json", key, lambda: {"n": next(values)})["n"] for key in "xxy"]
    assert found == [0, 0, 1]


def test_an_output_replaces_only_what_was_written_as_an_output(tmp_path):
    write_output(path := tmp_path / "table.csv", b"first")
    write_output(path, b"second")
    path.write_bytes(b"typed by a person")
    with pytest.raises(AacError, match="table.csv: the file exists"):
        write_output(path, b"third")
    assert path.read_bytes() == b"typed by a person"


def test_a_file_that_another_step_has_rewritten_is_not_damaged(tmp_path):
    made(Greeting(tmp_path, "a"))
    with Stamp(tmp_path, "another", "", ("hello.txt",)).rewriting():
        (tmp_path / "hello.txt").write_text("as aac_train rewrites the card of a recipe's phase")
    assert read_unchanged(tmp_path / "hello.txt", "").startswith(b"as aac_train")
    (tmp_path / "hello.txt").write_text("by neither")
    with pytest.raises(AacError, match="hello.txt: damaged.*Start anew"):
        read_unchanged(tmp_path / "hello.txt", "Start anew")


def test_an_output_goes_through_a_pipe_and_leaves_it_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_output(pipe, b"table")
        assert pipe.is_fifo() and reader.read() == b"table"


def test_an_output_goes_through_a_link_and_leaves_it_in_place(tmp_path):
    (link := tmp_path / "link.tex").symlink_to(table := tmp_path / "table.tex")
    for data in b"first", b"second":
        write_output(link, data)
        assert link.is_symlink() and table.read_bytes() == data
