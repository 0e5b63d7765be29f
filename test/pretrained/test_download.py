import hashlib
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import py7zr
import pytest

from espnet2_aac.corpora.clotho import REMOTES, download_clotho
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained.download import Remote, download, remote_size, unpack
from test.support.servers import Files, serve

DATA = bytes(range(256)) * 2000
CHECKSUM = f"md5:{hashlib.md5(DATA).hexdigest()}"


def test_a_download_that_breaks_off_resumes_where_it_stopped(tmp_path):
    with serve(files := Files({"a": DATA}, cut=200_000)) as address:
        assert download(Remote(f"{address}/a", CHECKSUM), tmp_path / "a").read_bytes() == DATA
    assert 100_000 < files.offsets[-1] <= 200_000


@pytest.mark.parametrize("ranges", [True, False])
def test_an_earlier_runs_part_is_completed(tmp_path, ranges):
    (tmp_path / "a.part").write_bytes(DATA[:1000])
    with serve(files := Files({"a": DATA}, ranges=ranges)) as address:
        assert download(Remote(f"{address}/a", CHECKSUM), tmp_path / "a").read_bytes() == DATA
    assert files.offsets[-1] == 1000 * ranges


@pytest.mark.parametrize(("name", "message"), [("a", "wrong md5 checksum"), ("gone", "HTTP status 404")])
def test_a_wrong_or_missing_file_leaves_nothing(tmp_path, name, message):
    with serve(Files({"a": DATA[:-1]})) as address, pytest.raises(AacError, match=message):
        download(Remote(f"{address}/{name}", CHECKSUM), tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["../out.txt", "/out.txt", "a/../../out.txt"])
def test_a_zip_never_writes_outside_its_folder(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "x")
    with pytest.raises(AacError, match="outside the folder"):
        unpack(tmp_path / "a.zip", tmp_path / "folder")
    assert os.listdir(tmp_path) == ["a.zip"]


def test_a_7z_with_a_link_is_refused(tmp_path):
    (tmp_path / "link").symlink_to("..")
    with py7zr.SevenZipFile(tmp_path / "a.7z", "w") as archive:
        archive.write(tmp_path / "link", "link")
    with pytest.raises(AacError, match="outside the folder"):
        unpack(tmp_path / "a.7z", tmp_path / "folder")


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr("espnet2_aac.pretrained.download.time.sleep", (pauses := []).append)
    return pauses


def busy(answers):
    """Gives `answers` in turn, where None is the file, and then the file. Like Zenodo, it wants a client's name."""

    def respond(handler, body):
        if not handler.headers["User-Agent"].startswith("espnet2-aac"):
            handler.send(403, b"")
        elif answers and (answer := answers.pop(0)):
            handler.send(answer[0], b"", {"Retry-After": answer[1]} if answer[1:] else {})
        else:
            Files({"a": DATA})(handler, body)

    return respond


def test_a_busy_server_is_waited_out_in_the_survey_and_in_the_download(tmp_path, pauses):
    with serve(busy([(429, 70), (504,), None, None, (503, "soon")])) as address:
        assert remote_size(f"{address}/a") == len(DATA)
        assert download(Remote(f"{address}/a", CHECKSUM), tmp_path / "a").read_bytes() == DATA
    assert pauses == [70, 4, 1]


@pytest.mark.parametrize(
    ("answer", "message", "seconds"), [((502,), "status 502", 120), ((429, 3600), "60 minutes", 0), ((410,), "410", 0)]
)
def test_the_waiting_is_bounded(pauses, answer, message, seconds):
    with serve(busy([answer] * 100)) as address, pytest.raises(AacError, match=message):
        remote_size(f"{address}/a")
    assert sum(pauses) == seconds


def at_once(action):
    with ThreadPoolExecutor(4) as pool:
        return [future.result() for future in [pool.submit(action) for _ in range(4)]]


def test_runs_that_download_one_file_at_once_fetch_it_once(tmp_path):
    with serve(files := Files({"a": DATA})) as address:
        assert at_once(lambda: download(Remote(f"{address}/a", CHECKSUM), tmp_path / "a").read_bytes()) == [DATA] * 4
    assert len(files.offsets) == 2  # one asks for the size
    assert os.listdir(tmp_path) == ["a"]


def test_runs_that_unpack_one_archive_at_once_all_find_it_whole(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(100):
            archive.writestr(str(number), "x")
    assert at_once(lambda: len(os.listdir(unpack(tmp_path / "a.zip", tmp_path / "folder")))) == [100] * 4


@pytest.fixture
def zenodo():
    """Clotho's addresses on a server that answers each with one small archive, and that archive."""
    with py7zr.SevenZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("x", "a.wav")
    checksum = f"md5:{hashlib.md5(data.getvalue()).hexdigest()}"
    with serve(Files({"a": data.getvalue()})) as address:
        yield dict.fromkeys(REMOTES, Remote(f"{address}/a", checksum)), data.getvalue()


def test_runs_that_fetch_clotho_at_once_all_succeed(tmp_path, zenodo):
    at_once(lambda: download_clotho(tmp_path, zenodo[0]))
    assert len(list(tmp_path.glob("*/a.wav"))) == 4 and len(os.listdir(tmp_path)) == 8


def test_an_archive_that_the_user_brought_is_checked_and_kept(tmp_path, zenodo):
    remotes, data = zenodo
    (archive := tmp_path / "clotho_audio_validation.7z").write_bytes(data + b"x")
    with pytest.raises(AacError, match="wrong md5 checksum"):
        download_clotho(tmp_path, remotes)
    archive.write_bytes(data)
    download_clotho(tmp_path, remotes)
    assert list(tmp_path.glob("*.7z")) == [archive]
