"""Models and data sets from a local path, or file by file from the Hugging Face hub.

No repository is ever listed, since mirrors do not all serve that. A layout names the files instead.

A tokenizer of transformers, which is never a blank one.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

from espnet2_aac.data.formats import parse_json
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.pretrained import Asset
from espnet2_aac.pretrained.hub_layouts import Choice, Layout, Selection
from espnet2_aac.progress import progress

logger = logging.getLogger(__name__)


_FILE_SUFFIXES = (".pt", ".pth", ".zip", ".json", ".ckpt", ".bin")
_QUICK_SECONDS = 5  # for a question that a usable cache can do without


def announce(what: str, size: int) -> None:
    logger.info("Downloading %s (%s)", what, format_size(size) if size else "size unknown")


def cache_dir() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def fetch(source: str, layout: Layout, repo_type: str = "model", revision: str | None = None) -> Path:
    """`source` if it exists, else the cache's folder for that hub id. Once fetched, it needs no network."""
    if local := _local(source):
        return local
    with _explaining(source, repo_type):
        if cached := _from_cache(source, layout, repo_type, revision):
            if cached.unsure:
                _settle(source, layout, repo_type, cached.folder, tuple(cached.unsure))
            return cached.folder
        return _OnHub(source, repo_type, revision).download(layout)


def revision_of(source: str, layout: Layout, revision: str | None) -> str | None:
    """The commit that `fetch` gives. A local folder has none."""
    return None if _local(source) else fetch(source, layout, revision=revision).name


def is_here(source: str, layout: Layout, repo_type: str = "model") -> bool:
    """Asks no server."""
    return Path(source).expanduser().exists() or (_is_hub_id(source) and bool(_from_cache(source, layout, repo_type)))


def hub_asset(source: str, layout: Layout, repo_type: str = "model", revision: str | None = None) -> Asset:
    def missing_bytes() -> int:
        with _explaining(source, repo_type):
            if _local(source) or _from_cache(source, layout, repo_type, revision):
                return 0
            layout(files := _OnHub(source, repo_type, revision))
            return max(1, files.missing_bytes)

    return Asset(source, cache_dir(), missing_bytes, partial(fetch, source, layout, repo_type, revision))


class _Lacking(Exception):
    """A file that the layout needs is not there."""


class _Repository(Selection):
    def __init__(self, source: str, repo_type: str, commit: str | None = None) -> None:
        self._source, self._repo_type, self._commit = source, repo_type, commit

    def need(self, *choices: Choice, folder: str = "") -> Choice:
        for choice in choices:
            names = [_join(folder, name) for name in ([choice] if isinstance(choice, str) else choice)]
            if all(map(self._has, names)):
                self._pick(names)
                return choice
        wanted = (choice if isinstance(choice, str) else " with ".join(choice) for choice in choices)
        raise _Lacking(f"it has no {_join(folder, ' or '.join(wanted))}")

    def read(self, name: str, folder: str = "") -> Any:
        self.need(name, folder=folder)
        path = self._path(_join(folder, name))
        return parse_json(path.read_bytes(), path)

    def _look_up(self, name: str) -> object:
        """The cached file's path, None if the cache knows nothing, or else a sign that the hub has no such file."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self._source, name, revision=self._commit, repo_type=self._repo_type)

    def _has(self, name: str) -> bool:
        return isinstance(self._look_up(name), str)

    def _path(self, name: str) -> Path:
        return Path(str(self._look_up(name)))

    def _pick(self, names: list[str]) -> None:
        self._picked = names[0]

    @property
    def folder(self) -> Path:
        return self._path(self._picked).parents[self._picked.count("/")]


class _InCache(_Repository):
    def __init__(self, source: str, repo_type: str, commit: str | None) -> None:
        super().__init__(source, repo_type, commit)
        self.unsure: list[str] = []  # optional files that the hub was never asked for

    def optional(self, *choices: str, folder: str = "") -> None:
        found = {name: self._look_up(_join(folder, name)) for name in choices}
        if None in found.values() and not any(isinstance(path, str) for path in found.values()):
            self.unsure.append(_join(folder, choices[0]))


class _OnHub(_Repository):
    def __init__(self, source: str, repo_type: str, commit: str | None = None, seconds: float | None = None) -> None:
        super().__init__(source, repo_type, commit)
        self._seconds = seconds
        self._sizes: dict[str, int | None] = {}  # None: the hub has no such file
        self._wanted: dict[str, int] = {}
        self._absent: list[str] = []

    @property
    def missing_bytes(self) -> int:
        return sum(size for name, size in self._wanted.items() if not isinstance(self._look_up(name), str))

    def optional(self, *choices: str, folder: str = "") -> None:
        try:
            self.need(*choices, folder=folder)
        except _Lacking:
            self._absent += [_join(folder, name) for name in choices]

    def download(self, layout: Layout) -> Path:
        layout(self)
        if size := self.missing_bytes:
            announce(self._source, size)
        # The largest file is one that is needed. It comes last, so that a broken download never looks whole.
        for name in sorted(self._wanted, key=self._wanted.__getitem__):
            self._path(name)
        # The hub's client keeps these marks itself, but only where a 404 names its commit, as a mirror's may not.
        with suppress(OSError):  # a cache may be read-only
            for name in self._absent:
                mark = self.folder.parents[1] / ".no_exist" / self.folder.name / name
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        return self.folder

    def _has(self, name: str) -> bool:
        if name not in self._sizes:
            self._sizes[name] = self._ask(name)
        return self._sizes[name] is not None

    def _ask(self, name: str, patiently: bool = False) -> int | None:
        import huggingface_hub as hub
        from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

        url = hub.hf_hub_url(self._source, name, repo_type=self._repo_type, revision=self._commit)
        seconds = self._seconds or hub.constants.HF_HUB_ETAG_TIMEOUT
        try:
            return hub.get_hf_file_metadata(url, timeout=seconds, retry_on_errors=patiently).size or 0
        except (RepositoryNotFoundError, RevisionNotFoundError):
            raise
        except HfHubHTTPError as error:
            status = error.response.status_code
            if status == 404:
                return None
            # A busy hub is waited for. One that cannot be reached is not, which the client's patience would include.
            if (status == 429 or status >= 500) and not (patiently or self._seconds):
                return self._ask(name, patiently=True)
            raise

    def _pick(self, names: list[str]) -> None:
        super()._pick(names)
        self._wanted |= {name: self._sizes[name] or 0 for name in names}

    def _path(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        def bar(**options: Any) -> Any:
            shown = {key: options[key] for key in ("total", "initial") if key in options}
            return progress(None, PurePosixPath(name).name, unit="B", unit_scale=True, **shown)

        options: dict[str, Any] = {"repo_type": self._repo_type, "revision": self._commit, "tqdm_class": bar}
        path = Path(hf_hub_download(self._source, name, **options))
        self._commit = path.parents[name.count("/")].name  # every file is of the first one's commit
        return path


def _from_cache(source: str, layout: Layout, repo_type: str, revision: str | None = None) -> _InCache | None:
    try:
        layout(files := _InCache(source, repo_type, revision))
    except _Lacking:
        return None
    return files


@cache  # once a process
def _settle(source: str, layout: Layout, repo_type: str, folder: Path, unsure: tuple[str, ...]) -> None:
    """Completes a cache that another program filled. It has all that is needed, so the hub may stay silent."""
    try:
        _OnHub(source, repo_type, folder.name, _QUICK_SECONDS).download(layout)
    except Exception as error:  # as in _explaining
        logger.warning(
            "%s: using the cached files. If the hub also has %s, they are incomplete; it could not be asked (%s)",
            *(source, " or ".join(unsure), _cause(error)),
        )


@contextmanager
def _explaining(source: str, repo_type: str) -> Iterator[None]:
    try:
        yield
    except AacError:
        raise
    except _Lacking as error:
        raise AacError(f"{source}: not the kind of {repo_type} that is needed here: {error}") from error
    except Exception as error:  # the hub's own errors and those of its HTTP client share no base class
        if isinstance(error, OSError) and error.errno:
            raise
        raise AacError(
            f"{source}: neither a local path nor to be had from the Hugging Face hub ({_cause(error)}). Check the "
            f"name, or run 'hf download {source} --repo-type {repo_type} --local-dir DIR' where that works, and name "
            "the folder"
        ) from error


def _cause(error: Exception) -> str:
    from huggingface_hub.errors import OfflineModeIsEnabled

    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    return first_line(error)[:80].strip(" .").removesuffix(": None")


def _local(source: str) -> Path | None:
    if (path := Path(source).expanduser()).exists():
        return path
    if not _is_hub_id(source):
        raise AacError(f"{source}: no such file or folder")
    return None


def _join(folder: str, name: str) -> str:
    return str(PurePosixPath(folder, name))


def _is_hub_id(source: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)) and not source.endswith(_FILE_SUFFIXES)


def load_tokenizer(folder: Path, source: object) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise AacError(f"{source}: not a tokenizer ({first_line(error)})") from error
    require_vocabulary(tokenizer, source)
    return tokenizer


def require_vocabulary(tokenizer: Any, source: object) -> None:
    """From a folder with a config and no vocabulary, transformers builds a tokenizer that knows no word."""
    if not any(map(str.isalnum, "".join(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()))):
        raise AacError(f"{source}: its tokenizer has no vocabulary: a file such as tokenizer.json is missing")
