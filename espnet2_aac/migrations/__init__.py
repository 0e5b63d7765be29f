"""Converts what older releases stored to today's formats. No other package knows an older format.

This module converts the files of a model and of a decoding in memory, as they are read, since they may be read-only.
`scores.py` does so for scores, and `work_folder.py` converts a work folder on disk before a recipe runs in it.
"""

import re
from contextlib import suppress
from pathlib import Path

from espnet2_aac.data import formats
from espnet2_aac.data.formats import Record
from espnet2_aac.decode.hypothesis import NBest, parse_nbest
from espnet2_aac.errors import AacError

# A config may name a built-in class by its path. These modules have moved since format 2.
_MOVED_MODULES = {
    "embedders.hashed": "text_models.embedders",
    "embedders.sentence": "text_models.embedders",
    "embedders.instructor": "text_models.instructor",
    "decode.scorers": "decode.rerank",
}
# Format 1 of `ranked.jsonl` had these fields for its three scorers, and no table of scores.
_SCORE_FIELDS = {"decoder": "log_prob", "encoder": "similarity", "consensus": "consensus"}


def read_card_record(data: bytes, where: object) -> Record:
    """Return the content of a `model.json` of any version in today's form."""
    stored = formats.parse_json(data, where)
    record = formats.check_version("model", stored, where)
    if stored["version"] >= 3:
        return record
    record = formats.parse_json(re.sub(rb"espnet2_aac\.([\w.]+):", _with_moved_module, data), where)
    del record["version"]
    # Format 1 kept sentences in place of a history. Neither it nor format 2 recorded the clips of training.
    record["notes"] = record.pop("departures", ())
    with suppress(TypeError, KeyError):  # the card is malformed, and its validation says where
        sets = dict.fromkeys(name for phase in record["history"] for name in phase["sets"])
        rate = record["encoder"]["sample_rate"]
        record["seen"] = [{"name": name, "role": "training", "sample_rate": rate} for name in sets]
    return record


def read_ranked(path: Path) -> dict[str, NBest]:
    """Return the candidates in a `ranked.jsonl` of any version, by clip id."""
    records = list(formats.load_lines("ranked", path))
    try:
        for candidate in (candidate for record in records for candidate in record["candidates"]):
            scores = {name: candidate[key] for name, key in _SCORE_FIELDS.items() if candidate.get(key) is not None}
            candidate.setdefault("scores", scores)
        return {record["id"]: parse_nbest(record) for record in records}
    except (KeyError, TypeError, AttributeError) as error:
        raise AacError(f"{path}: damaged; delete it and run stages 10 and 11 again") from error


def _with_moved_module(match: re.Match[bytes]) -> bytes:
    """Return a matched `espnet2_aac.module:` with the name that this module has today."""
    module = match[1].decode()
    return f"espnet2_aac.{_MOVED_MODULES.get(module, module)}:".encode()
