"""What the readers of JSON and YAML corpora share."""

from collections.abc import Iterable
from typing import Any

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.captions import clean_caption
from espnet2_aac.text import normalize_caption


def entry[T](record: Any, key: str, kind: type[T], where: str) -> T:
    if not isinstance(record, dict) or key not in record:
        raise AacError(f"{where}: has no {key!r}")
    if not isinstance(record[key], kind):
        raise AacError(f"{where}: {key!r} must be {'a list' if kind is list else 'text'}, not {record[key]!r:.60}")
    return record[key]


def captions_in(values: Iterable[object], where: str) -> tuple[str, ...]:
    """As in a table, a value without a word is no caption."""
    captions = []
    for value in (value for value in values if value is not None):
        if not isinstance(value, str):
            raise AacError(f"{where}: a caption must be text, not {value!r:.60}")
        captions += [caption] if normalize_caption(caption := clean_caption(value, where)) else []
    return tuple(captions)
