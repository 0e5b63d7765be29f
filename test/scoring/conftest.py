import pytest

from test.scoring.runs import Runs


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("AAC_JAVA", "no-such-java")
    return Runs(tmp_path / "my work")
