"""Models and data sets from a local path or from the Hugging Face hub."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from espnet2_aac.errors import AacError, first_line

logger = logging.getLogger(__name__)

_OTHER_FRAMEWORKS = ["*.onnx", "onnx/*", "openvino/*", "*.h5", "*.msgpack", "*.ot", "*.md", ".gitattributes"]
_PICKLED_WEIGHTS = ["pytorch_model*"]
_FILE_SUFFIXES = (".pt", ".pth", ".zip", ".json", ".ckpt", ".bin")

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


def cache_dir() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def fetch(source: str, files: Sequence[str] | None = None, repo_type: str = "model") -> Path:
    """`source` if it exists, else the hub's snapshot of that id. A cached one needs no network.

    `files` are patterns of the only files wanted.
    """
    local = Path(source).expanduser()
    if local.exists():
        return local
    if not _is_hub_id(source):
        raise AacError(f"{source}: no such file or folder")
    try:
        return cached(source, files, repo_type) or _download(source, files, repo_type)
    except DownloadDeferred:
        raise
    except Exception as error:  # the hub's own errors and those of its HTTP client share no base class
        if isinstance(error, OSError) and error.errno:
            raise
        cause = first_line(error)[:80].strip(" .").removesuffix(": None")
        raise AacError(
            f"{source}: neither a local path nor to be had from the Hugging Face hub ({cause}). Check the name, or "
            f"run 'hf download {source} --repo-type {repo_type} --local-dir DIR' where that works, and name the folder"
        ) from error


def cached(source: str, files: Sequence[str] | None = None, repo_type: str = "model") -> Path | None:
    """The snapshot in the local cache. The hub's client refuses one whose download did not finish."""
    attempts = [([], list(files))] if files else [([], _PICKLED_WEIGHTS), (_PICKLED_WEIGHTS, ["*.safetensors"])]
    for ignore, wanted in attempts if _is_hub_id(source) else ():
        with suppress(OSError):
            folder = Path(_snapshot(source, files, repo_type, ignore, local_files_only=True))
            if any(any(folder.glob(pattern)) for pattern in wanted):
                return folder
    return None


def _download(source: str, files: Sequence[str] | None, repo_type: str) -> Path:
    import huggingface_hub as hub
    from tqdm import tqdm

    # Pickled weights are fetched only where there are no safetensors.
    names = hub.list_repo_files(source, repo_type=repo_type)
    has_both = not files and any(re.fullmatch(r"[^/]+\.safetensors", name) for name in names)
    snapshot = partial(_snapshot, source, files, repo_type, _PICKLED_WEIGHTS if has_both else [])
    announce(source, sum(file.file_size or 0 for file in snapshot(dry_run=True) if file.will_download))
    with ExitStack() as bars:

        class Bar(tqdm):
            """The hub's client leaves its own bars open, and our next message would land in their line."""

            def __init__(self, **options: Any) -> None:
                options.update(leave=False, disable=not sys.stderr.isatty())
                super().__init__(**options)
                bars.callback(self.close)

        return Path(snapshot(tqdm_class=Bar))


def _snapshot(source: str, files: Sequence[str] | None, repo_type: str, ignore: list[str], **options: Any) -> Any:
    import huggingface_hub as hub

    wanted = list(files) if files else None
    return hub.snapshot_download(
        source, repo_type=repo_type, allow_patterns=wanted, ignore_patterns=_OTHER_FRAMEWORKS + ignore, **options
    )


def _is_hub_id(source: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)) and not source.endswith(_FILE_SUFFIXES)
