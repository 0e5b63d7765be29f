"""What the metrics download where there is neither conda nor Maven, against a server on loopback."""

import fcntl
import hashlib
import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from espnet2_aac.errors import AacError
from espnet2_aac.metrics import fense, java
from espnet2_aac.pretrained.download import Remote
from espnet2_aac.text_models import fluency
from test.support.servers import Files, serve


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("AAC_METRICS_HOME", str(tmp_path))
    for name in "JAVA_HOME", "AAC_JAVA":
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def fake_java(version):
    return f"#!/bin/sh\necho 'openjdk version \"{version}\" 2026-01-01' >&2\n".encode()


@pytest.mark.parametrize(
    ("version", "major"), [("1.8.0_402", 8), ("11.0.30-internal", 11), ("17.0.15", 17), ("25", 25)]
)
def test_java_versions_are_read_and_spice_needs_an_old_one(home, version, major):
    for path in home / "java", *(home / jar for jar in (java.SPICE_JAR, java.METEOR_JAR)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(fake_java(version))
        path.chmod(0o755)
    assert java.find_java().major == major
    assert java.obstacle(java.METEOR_JAR) is None
    assert (java.obstacle(java.SPICE_JAR) is None) == (major <= 14)


def test_java_comes_from_its_publisher_without_conda(home):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        member = tarfile.TarInfo("jdk-11-jre/bin/java")
        member.size, member.mode = len(fake_java("11.0.1")), 0o755
        tar.addfile(member, io.BytesIO(fake_java("11.0.1")))
    with serve(server := Files({"jre": archive.getvalue()})) as address:
        package = {"link": f"{address}/jre", "checksum": hashlib.sha256(archive.getvalue()).hexdigest()}
        server.files["api"] = [{"binary": {"package": package}}]
        with pytest.raises(AacError, match="JAVA_HOME"):
            java.install_java(f"{address}/gone")
        java.install_java(f"{address}/api")
    assert java.find_java() == java.Java(home / "java/jdk-11-jre/bin/java", 11)


def test_corenlp_comes_from_its_publisher_without_maven(home):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
        for jar in java.CORENLP_JARS:
            zipped.writestr(f"stanford-corenlp-full-2015-12-09/{Path(jar).name}", jar)
    with serve(Files({"zip": archive.getvalue()})) as address:
        with pytest.raises(AacError, match="wrong sha1"):
            java.install_corenlp(Remote(f"{address}/zip", "sha1:0"))
        java.install_corenlp(Remote(f"{address}/zip", f"sha1:{hashlib.sha1(archive.getvalue()).hexdigest()}"))
    assert [(home / jar).read_text() for jar in java.CORENLP_JARS] == list(java.CORENLP_JARS)


def test_the_fluency_detector_is_kept_only_with_its_checksum(tmp_path, monkeypatch):
    name = "echecker_clotho_audiocaps_base"
    monkeypatch.setenv("FENSE_DATA", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    with serve(Files({f"{name}.ckpt": b"weights"})) as address:
        monkeypatch.setattr(fluency, "_RELEASES", address)
        with pytest.raises(AacError, match=rf"wrong sha256.*Save that file as .*{name}\.ckpt"):
            fluency.fetch_detector()
        assert not fluency.detector_path().exists()
        monkeypatch.setitem(fluency._SHA256, name, hashlib.sha256(b"weights").hexdigest())
        assert fluency.fetch_detector().read_bytes() == b"weights"


def test_each_part_that_cannot_be_installed_is_named_and_the_others_are_still_tried(home, cli, monkeypatch):
    def fail():
        raise AacError("no Java today")

    monkeypatch.setattr(java, "install_java", fail)
    monkeypatch.setattr(java, "install_jars", lambda: (home / "jars").touch())
    monkeypatch.setattr(java, "install_corenlp", lambda: (home / "corenlp").touch())
    assert "no Java today" in cli("install-metrics", "--no-fense", succeeds=False).err
    assert (home / "jars").exists() and (home / "corenlp").exists()


def test_no_step_runs_without_the_lock_that_a_second_installation_waits_for(home, cli, monkeypatch):
    steps = []

    def step():
        with (home / ".install.lock").open("a") as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        steps.append(step)

    for name in "install_java", "install_jars", "install_corenlp":
        monkeypatch.setattr(java, name, step)
    cli("install-metrics", "--no-fense")
    assert len(steps) == 3 and not (home / ".install.lock").exists()


def test_fenses_models_are_fetched_where_the_jars_are_read_only(home, cli, monkeypatch):
    (home / ".install.lock").mkdir()  # so that even root cannot write it
    monkeypatch.setattr("os.access", lambda path, mode: path != home)
    for name in "install_java", "install_jars", "install_corenlp":
        monkeypatch.setattr(java, name, lambda: None)
    monkeypatch.setattr(fense, "fetch_fense_models", (home / "fetched").touch)
    cli("install-metrics")
    assert (home / "fetched").exists()
