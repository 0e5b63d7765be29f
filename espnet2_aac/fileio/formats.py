"""The version of everything that we store, and JSON files that carry one. See `docs/formats.md`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.atomic import write_json, write_text

type Record = dict[str, Any]

VERSIONS = {
    "model": 1,
    "checkpoint": 1,
    "training": 1,
    "fingerprint": 1,
    "shard": 1,  # of an audio dump, a feature dump or a decoding
    "component": 1,
    "embeddings": 1,
    "mixups": 1,
    "nbest": 1,
    "ranked": 2,
    "candidate_scores": 1,
    "scores": 1,
    "experiment": 1,
}


class Damaged(AacError):
    """A stored file is not as it was written."""


def versioned(kind: str, record: Record) -> Record:
    return {"version": VERSIONS[kind], **record}


def check_version(kind: str, record: object, where: object) -> Record:
    """`record` without its version, if this release can read it."""
    if not isinstance(record, dict) or not isinstance(record.get("version"), int):
        raise Damaged(f"{where}: not one of our {kind} files: it has no format version")
    if record["version"] > VERSIONS[kind]:
        raise AacError(
            f"{where}: {kind} format {record['version']} is newer than this release reads "
            f"({VERSIONS[kind]}); upgrade espnet2_aac"
        )
    return {key: value for key, value in record.items() if key != "version"}


def parse_json(data: bytes | str, where: object) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{where}: damaged, not valid JSON ({error})") from error


def load(kind: str, path: Path) -> Record:
    return check_version(kind, parse_json(path.read_bytes(), path), path)


def load_if_whole(kind: str, path: Path) -> Record | None:
    """None for a file that is missing or damaged, and so is to be made again."""
    try:
        return load(kind, path)
    except (FileNotFoundError, Damaged):
        return None


def save(kind: str, path: Path, record: Record) -> None:
    write_json(path, versioned(kind, record))


def to_line(kind: str, record: Record) -> str:
    return json.dumps(versioned(kind, record)) + "\n"


def load_lines(kind: str, path: Path) -> Iterator[Record]:
    with path.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            if line.strip():
                where = f"{path}, line {number}"
                yield check_version(kind, parse_json(line, where), where)


def save_lines(kind: str, path: Path, records: Iterable[Record]) -> None:
    write_text(path, "".join(to_line(kind, record) for record in records))
