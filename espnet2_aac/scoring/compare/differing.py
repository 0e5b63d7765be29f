"""Which settings set each system apart, under the shortest names that still tell them from all others."""

from collections.abc import Sequence
from typing import Any

from espnet2_aac.fileio.formats import Record
from espnet2_aac.scoring.compare.settings import Settings, is_seed


def differing(systems: Sequence[Settings], baseline: Settings) -> tuple[Record, list[Record]]:
    """The commonest value of each setting that differs, and for each system the values that are not that one."""
    keys = [key for key in dict.fromkeys(key for settings in systems for key in settings.stored) if not is_seed(key)]
    columns = {key: {row: s.value(key) for row, s in enumerate(systems) if s.applies(key)} for key in keys}
    columns = _phases_joined({key: column for key, column in columns.items() if column})
    first = next(row for row, settings in enumerate(systems) if settings is baseline)
    usual: Record = {}
    own: list[Record] = [{} for _ in systems]
    for key, column in columns.items():
        values = [column[row] for row in sorted(column, key=lambda row: row != first)]  # the baseline's wins a tie
        if values.count(common := max(values, key=values.count)) < len(values):
            usual[name := _shortest(key, list(columns))] = common
            for row, value in column.items():
                if value != common:
                    own[row][name] = value
    return usual, own


def worded(settings: Record) -> str:
    return ", ".join(f"{key} {_value(value)}" for key, value in settings.items())


def _phases_joined(columns: dict[str, dict[int, Any]]) -> dict[str, dict[int, Any]]:
    """A setting that is always the same in pre-training and fine-tuning is one setting."""
    joined = {}
    for key, column in columns.items():
        phase, _, rest = key.partition(".")
        is_shared = phase in ("pretrain", "finetune") and columns.get(f"pretrain.{rest}") == columns.get(
            f"finetune.{rest}"
        )
        joined[rest if is_shared and rest not in columns else key] = column
    return joined


def _shortest(key: str, keys: Sequence[str]) -> str:
    parts = key.split(".")
    endings = [".".join(parts[start:]) for start in reversed(range(len(parts)))]
    if parts[-2:-1] == ["rerank_conf"]:
        del endings[0]  # "decoder 1" would not say that it is a weight
    return next((e for e in endings if not any(f".{k}".endswith(f".{e}") for k in keys if k != key)), key)


def _value(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_value, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
