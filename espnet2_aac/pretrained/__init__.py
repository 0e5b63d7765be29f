"""What a component needs from elsewhere, declared so that stage 1 can list every problem before it fetches."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Asset:
    name: str
    folder: Path  # where a download lands
    # 0 if it is here. Raises `AacError` if it cannot be had. It fetches nothing large.
    missing_bytes: Callable[[], int]
    fetch: Callable[[], object]
