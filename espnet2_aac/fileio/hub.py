"""Models and data sets from a local path or from the Hugging Face hub."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from espnet2_aac.errors import AacError, first_line

logger = logging.getLogger(__name__)

_OTHER_FRAMEWORKS = ["*.onnx", "onnx/*", "openvino/*", "*.h5", "*.msgpack", "*.ot", "*.md", ".gitattributes"]
_PICKLED_WEIGHTS = ["pytorch_model*"]

_deferring = ContextVar("deferring", default=False)


class DownloadDeferred(Exception):
    """Something is not here yet, but can be had."""

    def __init__(self, size: int) -> None:
        self.size = size


@contextmanager
def defer_downloads() -> Iterator[None]:
    """Inside, a download raises `DownloadDeferred`, so that stage 1 can find every problem first."""
    token = _deferring.set(True)
    try:
        yield
    finally:
        _deferring.reset(token)


def announce(what: str, size: int) -> None:
    if _deferring.get():
        raise DownloadDeferred(size)
    logger.info("Downloading %s (%s)", what, format_size(size) if size else "size unknown")


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def fetch(source: str, files: Sequence[str] | None = None, repo_type: str = "model") -> Path:
    """`source` if it exists, else the hub's snapshot of that id. A cached one needs no network.

    `files` are patterns of the only files wanted.
    """
    local = Path(source).expanduser()
    if local.exists():
        return local
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source) or local.suffix in (".pt", ".pth", ".zip", ".json"):
        raise AacError(f"{source}: no such file or folder")

    import huggingface_hub as hub

    def snapshot(ignore: list[str], **options: Any) -> Any:
        patterns = list(files) if files else None
        return hub.snapshot_download(
            source, repo_type=repo_type, allow_patterns=patterns, ignore_patterns=ignore, **options
        )

    # Pickled weights are fetched only where there are no safetensors. The hub refuses an unfinished snapshot.
    for ignore, wanted in ([], files or ["pytorch_model*"]), (_PICKLED_WEIGHTS, ["*.safetensors"]):
        with suppress(OSError):
            cached = Path(snapshot(_OTHER_FRAMEWORKS + ignore, local_files_only=True))
            if any(any(cached.glob(pattern)) for pattern in wanted) and not (files and ignore):
                return cached
    try:
        with hub.utils.disable_progress_bars():
            names = hub.list_repo_files(source, repo_type=repo_type)
            both_kinds = any(re.fullmatch(r"[^/]+\.safetensors", name) for name in names) and not files
            ignore = _OTHER_FRAMEWORKS + (_PICKLED_WEIGHTS if both_kinds else [])
            size = sum(file.file_size or 0 for file in snapshot(ignore, dry_run=True) if file.will_download)
            if size:
                announce(source, size)
            if not sys.stderr.isatty():
                return Path(snapshot(ignore))
        return Path(snapshot(ignore))
    except DownloadDeferred:
        raise
    except Exception as error:  # the hub's own errors and those of its HTTP client share no base class
        if isinstance(error, OSError) and error.errno:
            raise
        raise AacError(
            f"{source}: neither a local path nor to be had from the Hugging Face hub ({first_line(error)}). "
            f"Check the name, or run 'hf download {source} --repo-type {repo_type} --local-dir DIR' "
            "where there is a network, and name that folder"
        ) from error
