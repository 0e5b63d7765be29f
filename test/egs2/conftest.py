import pytest

from espnet2_aac.bin import recipe
from espnet2_aac.recipe.options import read_command_line
from test.support import shell, tiny


@pytest.fixture
def aac(capsys):
    """A subcommand of `bin.recipe` in this process. Returns what it printed; an `AacError` is raised as it is."""

    def run(*words):
        capsys.readouterr()
        recipe.main.__wrapped__([str(word) for word in words])
        return capsys.readouterr()

    return run


@pytest.fixture
def recipe_options(monkeypatch):
    """Go into a shipped recipe's folder, and return the options that its run.sh and some further words give."""

    def read(name, *words):
        monkeypatch.chdir(folder := tiny.ROOT / "egs2" / name / "aac1")
        return read_command_line([*shell.arguments_of_run_sh(folder), *map(str, words)], str(folder))

    return read
