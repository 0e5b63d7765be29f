import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from espnet2_aac.metrics import java
from espnet2_aac.metrics.evaluate import evaluate
from espnet2_aac.metrics.spice import remembering
from test.metrics.test_scores import CANDIDATES, NAMES, REFERENCES, needs


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def database(home):
    return (home / java.SPICE_JAR).parent / "cache/data.mdb"


@pytest.fixture
def parse(tmp_path_factory):
    """Does to the database what SPICE does, and returns what it held before."""

    def run(added, references=REFERENCES, before_the_end=lambda: None):
        with remembering(references, tmp_path_factory.mktemp("scratch")) as home:
            known = database(home).read_bytes() if database(home).exists() else b""
            database(home).write_bytes(known + added)
            before_the_end()
        return known

    return run


def test_parses_are_kept_for_the_same_references_in_any_order(parse):
    assert [parse(b"a"), parse(b"b", REFERENCES[::-1]), parse(b"c", REFERENCES[1:]), parse(b"")] == [
        b"",
        b"a",
        b"",
        b"ab",
    ]


def test_overlapping_runs_never_see_each_others_unfinished_work(parse):
    seen = []
    parse(b"a")
    parse(b"b", before_the_end=lambda: seen.append(parse(b"c")))
    assert seen == [b"a"] and parse(b"") == b"ab"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_run_changes_nothing(parse):
    parse(b"a")
    run = multiprocessing.get_context("fork").Process(
        target=parse, args=(b"half", REFERENCES, lambda: os.kill(os.getpid(), signal.SIGKILL))
    )
    run.start()
    run.join()
    assert run.exitcode == -signal.SIGKILL and parse(b"") == b"a"


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-8] + bytes(4) + data[-4:]])
def test_a_damaged_file_is_stated_and_replaced(parse, cache, caplog, damage):
    parse(b"a" * 100)
    (stored,) = cache.rglob("*.gz")
    stored.write_bytes(damage(stored.read_bytes()))
    assert parse(b"b") == b"" and "parses the references again" in caplog.text
    assert parse(b"") == b"b"


def test_a_folder_that_cannot_be_written_is_stated_and_stops_nothing(parse, cache, caplog):
    cache.write_text("a file, since root writes to any folder")
    assert parse(b"a") == parse(b"a") == b"" and "Set XDG_CACHE_HOME" in caplog.text


@pytest.mark.slow
def test_spice_scores_alike_with_the_cache_side_by_side_and_writes_nothing_to_the_installation(cache, monkeypatch):
    needs("spice")
    first, second = CANDIDATES[:8], [*CANDIDATES[:2], "", *(f"a loud {text[2:]}" for text in CANDIDATES[3:8])]

    def spice(candidates):
        return evaluate(NAMES[:8], candidates, REFERENCES[:8], ["spice"]).metrics["spice"].per_clip

    def files(folder):
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}

    installed = files(java.tools_home() / "aac-metrics")
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache.with_name("other")))
        alone = spice(second)
    expected = spice(first)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(spice, [first, second])) == [expected, alone] and expected != alone
    stored = files(cache)
    assert spice(second) == alone and files(cache) == stored, "it had nothing new to parse"
    assert files(java.tools_home() / "aac-metrics") == installed
