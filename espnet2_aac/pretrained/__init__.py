"""Finds, downloads and loads the weights and files that others publish."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Asset:
    """A download that a component needs, declared so that stage 1 can list every problem before it fetches anything."""

    name: str
    folder: Path  # where a download lands
    # 0 if it is here. Raises `AacError` if it cannot be had. It fetches nothing large.
    missing_bytes: Callable[[], int]
    fetch: Callable[[], object]
