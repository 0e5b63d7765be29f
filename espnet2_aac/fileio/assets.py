"""What a component needs from elsewhere, declared so that stage 1 can list every problem before it fetches."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Asset:
    name: str
    folder: Path  # where a download lands
    # 0 if it is here. Raises `AacError` if it cannot be had. It fetches nothing large.
    missing_bytes: Callable[[], int]
    fetch: Callable[[], object]


def declared_assets(component: type, conf: Mapping[str, Any]) -> list[Asset]:
    """The answer of its optional static method `assets`, which gets `conf` with the constructor's defaults."""
    if not hasattr(component, "assets"):
        return []
    parameters = inspect.signature(component).parameters.values()
    return list(component.assets({p.name: p.default for p in parameters if p.default is not p.empty} | dict(conf)))
