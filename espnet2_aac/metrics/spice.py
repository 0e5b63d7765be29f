"""SPICE's parsed sentences, kept from one system to the next. Parsing the references is most of its time."""

import gzip
import logging
import os
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from espnet2_aac.cache.keys import digest
from espnet2_aac.metrics import java

logger = logging.getLogger(__name__)

_MOST_BYTES = 100_000_000  # every system adds its own captions; past this size they are not kept


@contextmanager
def remembering(references: Sequence[Sequence[str]], scratch: Path) -> Iterator[Path]:
    """A `cache_path` for aac-metrics' `spice(separate_cache_dir=False)`, which holds these references' earlier parses.

    SPICE can hang on a database that another run has open, so each run works on a copy of its own. Only a run
    that succeeds stores its copy, whole and in one step.
    """
    installed, home = (java.tools_home() / java.SPICE_JAR).parent, scratch / "spice"
    private = (home / java.SPICE_JAR).parent
    database = private / "cache" / "data.mdb"
    database.parent.mkdir(parents=True)
    for name in Path(java.SPICE_JAR).name, "lib":
        (private / name).symlink_to(installed / name)
    key = digest(java.SPICE_JAR, java.CORENLP_JARS, sorted({text for texts in references for text in texts}))
    stored = _folder() / f"{key}.mdb.gz"

    if known := _load(stored):
        database.write_bytes(known)
    yield home
    if (parses := database.read_bytes()) != known and not (known and len(parses) > _MOST_BYTES):
        _store(stored, parses)


def _folder() -> Path:
    """The user's, since the installation may be shared and read-only."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "espnet2_aac", "spice")


def _load(path: Path) -> bytes:
    """gzip's checksum keeps a damaged database, which would crash Java, from being used."""
    try:
        return gzip.decompress(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except (OSError, EOFError, zlib.error) as error:
        logger.warning("%s cannot be read (%s), so SPICE parses the references again", path, error)
        return b""


def _store(path: Path, parses: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (whole := Path(folder, path.name)).write_bytes(gzip.compress(parses, compresslevel=1))
            whole.replace(path)
    except OSError as error:
        logger.warning(
            "SPICE's parses cannot be kept in %s (%s), so the next system takes as long. "
            "Set XDG_CACHE_HOME to a folder that you can write",
            path.parent,
            error.strerror,
        )
