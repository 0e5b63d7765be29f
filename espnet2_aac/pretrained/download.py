"""Downloads files, with resuming and checksums, and unpacks archives so that nothing lands outside their folder."""

import hashlib
import logging
import shutil
import tarfile
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from espnet2_aac.data.atomic import exclusive
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.pretrained.hub import announce
from espnet2_aac.progress import progress

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
_TRIES_WITHOUT_PROGRESS = 4
_PAUSES = (1, 4, 15, 40, 60)  # seconds between tries, where a busy server names no time
_LONGEST_PAUSE = 300
# Zenodo has refused the default name of requests. Sizes and ranges must be those of the file itself.
_HEADERS = {"User-Agent": "espnet2-aac (audio captioning toolkit)", "Accept-Encoding": "identity"}


@dataclass(frozen=True)
class Remote:
    """The address and the checksum of a file to download."""

    url: str
    checksum: str | None  # "md5:<hex>", or any other algorithm of hashlib; None if the caller checks


def get(url: str, offset: int = 0) -> requests.Response:
    """Request a URL for streaming, from byte `offset` on if the server supports ranges.

    A busy server (status 429 or 5xx) is tried again a few times.

    Raises:
        AacError: if the server refuses, or stays busy.
    """
    headers = _HEADERS | ({"Range": f"bytes={offset}-"} if offset else {})
    pauses = list(_PAUSES)
    while True:
        response = requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
        status = response.status_code
        if response.ok or (offset and status == requests.codes.range_not_satisfiable):
            return response
        response.close()
        failure = f"cannot download {url}: HTTP status {status}"
        if not pauses or (status != requests.codes.too_many_requests and status < 500):
            raise AacError(failure)
        seconds: float = pauses.pop(0)
        with suppress(InvalidHeader):
            seconds = max(seconds, Retry().parse_retry_after(response.headers.get("Retry-After", "0")))
        if seconds > _LONGEST_PAUSE:
            raise AacError(f"{failure}, and the server asks for a pause of {seconds / 60:.0f} minutes; run again then")
        logger.warning("%s answers with HTTP status %d; trying again in %.0f s", url, status, seconds)
        time.sleep(seconds)


def remote_size(url: str) -> int:
    """Ask a server for a file's size in bytes, which is 0 if it does not say.

    Raises:
        AacError: if the file cannot be downloaded.
    """
    try:
        with get(url) as response:
            return int(response.headers.get("Content-Length", 0))
    except requests.RequestException as error:
        raise AacError(f"cannot download {url}: the server cannot be reached") from error


def download(remote: Remote, path: Path) -> Path:
    """Download a file unless `path` exists. It appears there only once it is whole and its checksum is right.

    A download that broke off is resumed. If several runs want the same file, one fetches it and the others wait.

    Returns:
        `path`.

    Raises:
        AacError: if the server does not give the file, or its checksum is wrong.
    """
    if not path.exists():  # a folder that has the file may be read-only, so the lock comes second
        with exclusive(path):
            if not path.exists():
                _fetch(remote, path)
    return path


def unpack(archive: Path, folder: Path) -> Path:
    """Unpack a 7z, zip or tar.gz file as `folder`, unless that exists. The folder appears only once it is whole.

    Returns:
        `folder`.

    Raises:
        AacError: if the archive is damaged, or an entry could lead outside the folder.
    """
    with exclusive(folder):
        if not any(folder.glob("*")):
            _extract(archive, folder)
    return folder


def download_and_unpack(remote: Remote, archive: Path, folder: Path) -> None:
    """Download an archive, unpack it as `folder` and delete it, unless the folder exists.

    An archive that was there already may be the user's, so it is checked and then kept.
    """
    if folder.is_dir():
        return
    with exclusive(folder):
        if folder.is_dir():
            return
        was_there = archive.exists()
        if was_there and remote.checksum:
            verify(archive, remote.checksum, archive)
        _extract(download(remote, archive), folder)
        if not was_there:
            archive.unlink()


def verify(path: Path, checksum: str, source: object) -> None:
    """Refuse a file that does not have this checksum, such as `md5:<hex>`. The error names `source`."""
    algorithm, _, expected = checksum.partition(":")
    with path.open("rb") as stream:
        found = hashlib.file_digest(stream, algorithm).hexdigest()
    if found != expected:
        raise AacError(f"{source}: wrong {algorithm} checksum: {found}, not {expected}. The file is not used")


def _fetch(remote: Remote, path: Path) -> None:
    """Download into `<path>.part`, resuming after each break, then check the file and rename it."""
    size = remote_size(remote.url)
    announce(path.name, size)
    partial = path.with_name(f"{path.name}.part")
    partial.touch()
    failures = 0
    while not size or partial.stat().st_size < size:
        before = partial.stat().st_size
        try:
            _fetch_rest(remote.url, partial, size)
            break
        except requests.RequestException as error:
            failures = 1 if partial.stat().st_size > before else failures + 1
            if failures == _TRIES_WITHOUT_PROGRESS:
                raise AacError(f"the download of {remote.url} broke off; run again to resume") from error
            logger.warning("The download of %s broke off; resuming", path.name)
            time.sleep(failures - 1)
    try:
        if remote.checksum:
            verify(partial, remote.checksum, remote.url)
    except AacError:
        partial.unlink()
        raise
    partial.replace(path)


def _fetch_rest(url: str, partial: Path, size: int) -> None:
    """Append the bytes that a partial download lacks, or start it again if the server supports no ranges."""
    offset = partial.stat().st_size
    with get(url, offset) as response:
        if response.status_code == requests.codes.range_not_satisfiable:
            return  # nothing is left
        offset = offset if response.status_code == requests.codes.partial_content else 0
        bar = progress(None, partial.stem, total=size or None, initial=offset, unit="B", unit_scale=True)
        with bar, partial.open("ab" if offset else "wb") as stream:
            for chunk in response.iter_content(1 << 16):
                bar.update(stream.write(chunk))


def _extract(archive: Path, folder: Path) -> None:
    """Extract an archive into a scratch folder, and then rename that to `folder`."""
    import py7zr

    scratch = folder.with_name(f".{folder.name}.part")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    logger.info("Unpacking %s", archive.name)
    try:
        if archive.suffix == ".7z":
            with py7zr.SevenZipFile(archive) as seven:
                _check_members(archive, [(file.filename, file.is_symlink) for file in seven.files])
                seven.extractall(scratch)
        elif archive.suffix == ".gz":
            with tarfile.open(archive) as tar:
                tar.extractall(scratch, filter="data")
        else:
            with zipfile.ZipFile(archive) as zipped:  # it writes links as plain files
                _check_members(archive, [(name, False) for name in zipped.namelist()])
                zipped.extractall(scratch)
        scratch.replace(folder)
    except (py7zr.exceptions.ArchiveError, zipfile.BadZipFile, tarfile.TarError, EOFError) as error:
        raise AacError(f"{archive}: cannot be unpacked ({first_line(error)}); delete it and run again") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _check_members(archive: Path, members: list[tuple[str, bool]]) -> None:
    """Refuse an archive with a link or a path that could lead outside. A member is a name and whether it is a link."""
    for name, is_link in members:
        path = PurePosixPath(name.replace("\\", "/"))
        if is_link or path.is_absolute() or ".." in path.parts:
            raise AacError(f"{archive}: the entry {name!r} could lead outside the folder; nothing was unpacked")
