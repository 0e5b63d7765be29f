"""Finds a model or data set at a local path, or fetches it file by file from the Hugging Face hub.

A layout (see `hub_layouts`) names the files, since not every mirror can list a repository. Each file is compared once
with the checksum that the hub names for it.
"""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub  # its parts load on first use, after a command has set their environment variables

from espnet2_aac.cache.entries import read_cached_bytes, user_cache, write_cached_bytes
from espnet2_aac.cache.keys import digest
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.pretrained import Asset
from espnet2_aac.pretrained.hub_layouts import Layout, MissingFile, Selection
from espnet2_aac.progress import progress

logger = logging.getLogger(__name__)

_FILE_SUFFIXES = (".pt", ".pth", ".zip", ".json", ".ckpt", ".bin")
_QUICK_SECONDS = 5  # how long the hub may take to answer if the cache may be complete already


def fetch(source: str, layout: Layout, repo_type: str = "model", revision: str | None = None) -> Path:
    """Return the local path of a model or data set, after downloading the files that the hub's cache lacks.

    Once they are cached, it needs no network.

    Args:
        source: A local path, which is returned as it is, or an id on the hub.
        layout: Picks the files that are needed.
        repo_type: `model` or `dataset`.
        revision: A branch, tag or commit; by default `main`.

    Raises:
        AacError: if a file cannot be fetched, or does not have the checksum that the hub names.
    """
    if local := _local(source):
        return local
    with _explaining(source, repo_type):
        repository = _Repository(source, repo_type, revision)
        if (cached := repository.select_cached(layout)) is None:
            return repository.download(layout)
        if unknown := repository.unknown_files(cached):
            _complete(source, layout, repo_type, cached.local_folder(), tuple(unknown.items()))
        return cached.local_folder()


def revision_of(source: str, layout: Layout, revision: str | None) -> str | None:
    """Return the commit of the files that `fetch` gives, or None for a local path."""
    return None if _local(source) else fetch(source, layout, revision=revision).name


def is_here(source: str, layout: Layout) -> bool:
    """Say whether a model is a local path or is in the hub's cache, without asking any server."""
    is_local = Path(source).expanduser().exists()
    return is_local or (_is_hub_id(source) and bool(_Repository(source, "model", None).select_cached(layout)))


def hub_asset(source: str, layout: Layout, repo_type: str = "model", revision: str | None = None) -> Asset:
    """Describe what `fetch` would download for these arguments, so that stage 1 can check and fetch it."""
    from huggingface_hub.constants import HF_HUB_CACHE

    def missing_bytes() -> int:
        """Return the size of the files that the cache lacks, which is 0 only if it has them all."""
        repository = _Repository(source, repo_type, revision)
        with _explaining(source, repo_type):
            if _local(source) or repository.select_cached(layout):
                return 0
            return max(1, repository.missing_bytes(repository.select_remote(layout)))

    return Asset(source, Path(HF_HUB_CACHE), missing_bytes, partial(fetch, source, layout, repo_type, revision))


def load_tokenizer(folder: Path, source: object) -> Any:
    """Load a transformers tokenizer from a folder, without running any code from it.

    Raises:
        AacError: if the folder holds no tokenizer, or one without a vocabulary. The message names `source`.
    """
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise AacError(f"{source}: not a tokenizer ({first_line(error)})") from error
    require_vocabulary(tokenizer, source)
    return tokenizer


def require_vocabulary(tokenizer: Any, source: object) -> None:
    """Refuse a tokenizer that knows no word, as transformers builds from a folder without a vocabulary file."""
    if not any(map(str.isalnum, "".join(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()))):
        raise AacError(f"{source}: its tokenizer has no vocabulary: a file such as tokenizer.json is missing")


def announce(what: str, size: int) -> None:
    """Log that a download of `size` bytes begins. A size of 0 means that it is unknown."""
    logger.info("Downloading %s (%s)", what, format_size(size) if size else "size unknown")


def format_size(size: float) -> str:
    """Format a number of bytes as MB or GB."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


@dataclass
class _Repository:
    """One revision of a repository on the hub, and the files of it that are in the hub's cache."""

    source: str
    repo_type: str
    commit: str | None
    seconds: float | None = None  # the longest wait for an answer, if it is to be short
    metadata: dict[str, Any] = field(default_factory=dict)  # the hub's answers; None if it has no such file

    def select_cached(self, layout: Layout) -> Selection | None:
        """Pick a layout's files from the cache, or return None if one that it needs is not there."""
        try:
            return Selection(layout, self._is_cached, lambda name: Path(str(self._look_up(name))))
        except MissingFile:
            return None

    def select_remote(self, layout: Layout) -> Selection:
        """Pick a layout's files from those on the hub. Only the JSON files that it reads are downloaded."""
        return Selection(layout, self._is_on_hub, self._download_file)

    def missing_bytes(self, files: Selection) -> int:
        """Return the size of the files that were picked on the hub and are not cached."""
        return sum(self.metadata[name].size or 0 for name in set(files.picked) if not self._is_cached(name))

    def download(self, layout: Layout) -> Path:
        """Download the layout's files into the cache, and return their folder."""
        files = self.select_remote(layout)
        if size := self.missing_bytes(files):
            announce(self.source, size)
        # The largest file is one that is needed. It comes last, so that a broken download never looks whole.
        for name in sorted(files.picked, key=lambda name: self.metadata[name].size or 0):
            self._download_file(name)
        for name in files.absent:
            write_cached_bytes(*self._absence_record(name, self.commit), b"absent")
        return files.local_folder()

    def unknown_files(self, files: Selection) -> dict[str, bool]:
        """Return the optional files that are not cached and that the hub was never asked for, and if each is usual."""
        commit = files.local_folder().name
        return {
            name: usual
            for name, usual in files.absent.items()
            if self._look_up(name) is None and not read_cached_bytes(*self._absence_record(name, commit))
        }

    def _absence_record(self, name: str, commit: str | None) -> tuple[Path, str, str]:
        """Return the cache entry that says that a commit has no such file.

        The hub's client records that only if the 404 names its commit, which a mirror's may not. The entry lies in
        HF_HOME, so that it is copied with the models.
        """
        from huggingface_hub.constants import HF_ASSETS_CACHE

        return Path(HF_ASSETS_CACHE, "espnet2_aac"), digest(self.source, commit, name), ""

    def _look_up(self, name: str) -> object:
        """Return a file's path in the cache as text, None if it is unknown, or a marker if the hub has no such file."""
        return hub.try_to_load_from_cache(self.source, name, revision=self.commit, repo_type=self.repo_type)

    def _is_cached(self, name: str) -> bool:
        """Say whether the cache has a file with the right bytes. One with wrong bytes is moved aside."""
        if not isinstance(found := self._look_up(name), str):
            return False
        path = Path(found)
        if not path.is_symlink() or _has_checksum(path, path.readlink().name):  # a blob is named by its checksum
            return True
        blob = path.resolve()
        logger.warning("%s: the cached %s has the wrong checksum; moving %s aside", self.source, name, blob)
        blob.replace(f"{blob}.wrong-{blob.stat().st_mtime_ns}")  # not deleted, since a person may have edited it
        return False

    def _is_on_hub(self, name: str) -> bool:
        """Say whether the hub has a file. The hub is asked once for each."""
        if name not in self.metadata:
            self.metadata[name] = self._ask(name)
        return self.metadata[name] is not None

    def _ask(self, name: str, retry: bool = False) -> Any:
        """Ask the hub for a file's size and checksum. Return None if it has no such file."""
        from huggingface_hub import constants, errors

        url = hub.hf_hub_url(self.source, name, repo_type=self.repo_type, revision=self.commit)
        seconds = self.seconds or constants.HF_HUB_ETAG_TIMEOUT
        try:
            return hub.get_hf_file_metadata(url, timeout=seconds, retry_on_errors=retry)
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status == 404 and not isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
                return None
            # Only a busy hub is waited for. The client's retries would also wait for one that cannot be reached.
            if (status == 429 or status >= 500) and not (retry or self.seconds):
                return self._ask(name, retry=True)
            raise

    def _download_file(self, name: str) -> Path:
        """Download a file unless it is cached, check it, and return its path."""

        def bar(total: int | None = None, initial: int = 0, **_: Any) -> Any:
            """Show our progress bar in place of the client's."""
            return progress(None, PurePosixPath(name).name, total=total, initial=initial, unit="B", unit_scale=True)

        self._is_cached(name)  # moves wrong bytes aside, which the client would take for the file
        options: dict[str, Any] = {"repo_type": self.repo_type, "revision": self.commit, "tqdm_class": bar}
        path = Path(hub.hf_hub_download(self.source, name, **options))
        self.commit = path.parents[name.count("/")].name  # every file is of the first one's commit
        if not _has_checksum(path, self.metadata[name].etag or ""):
            path.resolve().unlink(missing_ok=True)
            raise AacError(
                f"{self.source}: the download of {name} does not have the checksum that the hub names, so it was "
                "deleted. Run again; if that fails too, check your proxy and HF_ENDPOINT"
            )
        return path


def _has_checksum(path: Path, etag: str) -> bool:
    """Say whether a file has the checksum that the hub gave as its ETag. An ETag that is no checksum passes.

    That is the SHA-256 of a large file and git's SHA-1 of a small one; some mirrors give a plain SHA-1. A file that
    passed is not read again until its size or times change.
    """
    stat = path.stat()
    entry = user_cache("verified"), digest(path.resolve(), etag, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns), ""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", etag) or read_cached_bytes(*entry):
        return True
    git_sha1 = partial(hashlib.sha1, b"blob %d\0" % stat.st_size)
    algorithms: list[Any] = ["sha256"] if len(etag) == 64 else [git_sha1, "sha1"]
    for algorithm in algorithms:
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, algorithm).hexdigest() == etag:
                write_cached_bytes(*entry, b"verified")
                return True
    return False


@cache  # once a process
def _complete(source: str, layout: Layout, repo_type: str, folder: Path, unknown: tuple[tuple[str, bool], ...]) -> None:
    """Fetch the optional files that a cache lacks because another program filled it.

    If the hub does not answer, the cache is refused when it lacks a usual file, and is used otherwise.
    """
    try:
        _Repository(source, repo_type, folder.name, _QUICK_SECONDS).download(layout)
    except AacError:
        raise
    except Exception as error:  # as in _explaining
        if lacking := [name for name, usual in unknown if usual]:
            raise AacError(
                f"{source}: the cached copy lacks {' and '.join(lacking)}, and the hub could not be asked "
                f"({_cause(error)}). Run once with the network; or, if the hub has no such file, name {folder}"
            ) from error
        logger.warning(
            "%s: using the cached files. The hub could not be asked whether it also has %s (%s)",
            *(source, " or ".join(name for name, _ in unknown), _cause(error)),
        )


@contextmanager
def _explaining(source: str, repo_type: str) -> Iterator[None]:
    """Turn a failure to get `source` from the hub into an `AacError` that says what the user can do."""
    try:
        yield
    except AacError:
        raise
    except MissingFile as error:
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
    """Summarise an error of the hub's client in a few words."""
    if hub.is_offline_mode():
        return "HF_HUB_OFFLINE is set"
    return first_line(error)[:80].strip(" .").removesuffix(": None")


def _local(source: str) -> Path | None:
    """Return `source` as a path if it exists, or None if it may be an id on the hub. Refuse anything else."""
    if (path := Path(source).expanduser()).exists():
        return path
    if not _is_hub_id(source):
        raise AacError(f"{source}: no such file or folder")
    return None


def _is_hub_id(source: str) -> bool:
    """Say whether `source` has the form of an id on the hub, rather than of a file's name."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)) and not source.endswith(_FILE_SUFFIXES)
