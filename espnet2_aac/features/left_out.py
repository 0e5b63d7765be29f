"""The list of pre-training clips that cannot be used: a line each, with its set, its id and the cause, between tabs."""

from collections.abc import Mapping
from pathlib import Path

from espnet2_aac.fileio.atomic import write_text

LEFT_OUT_FILE = "left_out.tsv"


def write_left_out(path: Path, causes: Mapping[str, Mapping[str, str]]) -> None:
    """No file stands for an empty list."""
    rows = [(name, key, " ".join(cause.split())) for name in causes for key, cause in sorted(causes[name].items())]
    if rows:
        write_text(path, "".join("\t".join(row) + "\n" for row in rows))
    else:
        path.unlink(missing_ok=True)


def read_left_out(path: Path | None) -> dict[str, dict[str, str]]:
    causes: dict[str, dict[str, str]] = {}
    for line in path.read_text("utf-8").splitlines() if path and path.exists() else ():
        name, key, cause = line.split("\t")
        causes.setdefault(name, {})[key] = cause
    return causes
