"""Turns corpora into data directories. A corpus's module has `prepare_<name>`, and may have `download_<name>`."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from espnet2_aac.cache.keys import digest
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.data.atomic import copy_file
from espnet2_aac.data.datadir import Clip, format_data_dir, write_data_dir
from espnet2_aac.errors import AacError, listing

logger = logging.getLogger(__name__)

_WRITTEN = ("wav.scp", "segments", "utt2name", "captions", "notes")


@dataclass
class Survey:
    """What stage 1 learns about a corpus before anything large is downloaded."""

    problems: list[str] = field(default_factory=list)
    download_bytes: int = 0
    sets: dict[str, tuple[int, float]] = field(default_factory=dict)  # clips, and their mean seconds


def read_surveys(lines: str) -> Survey:
    """Merge the surveys that a recipe's `local/download.sh --survey` printed, one line of JSON each."""
    whole = Survey()
    for part in (Survey(**json.loads(line)) for line in lines.splitlines() if line.startswith("{")):
        whole.problems += part.problems
        whole.download_bytes += part.download_bytes
        whole.sets |= part.sets
    return whole


def write_corpus_dir(folder: Path, clips: Sequence[Clip], notes: Sequence[str] = ()) -> None:
    """Write a data directory, without destroying one that a person made or edited.

    A stamp records the tables as they were written. In a folder of ours without a stamp, an edit cannot be told from
    a change of the corpus, so each table that is replaced is first copied to `<name>.<digest>`.

    Args:
        folder: The data directory.
        clips: Its clips.
        notes: Sentences that results on this data must state.

    Raises:
        AacError: if a table would be lost that `prepare` did not write as it is now.
    """
    old, new = _read_tables(folder), format_data_dir(folder, clips, notes)
    stamp = Stamp(folder, "prepare", digest(old))
    if not stamp.matches():
        replaced = [name for name in old if old[name] != new.get(name)]
        if replaced and stamp.stored_key():
            raise cannot_replace(folder, replaced)
        if replaced or not old:
            require_generated_ids(folder)
        for name in replaced:
            copy_file(folder / name, copy := folder / f"{name}.{digest(old[name])}")
            logger.warning("%s is written anew. In case you edited it, its former content is in %s", name, copy)
    elif old == new:
        return
    stamp.clear()
    write_data_dir(folder, clips, notes)
    Stamp(folder, "prepare", digest(new)).write()


def require_generated_ids(folder: Path) -> None:
    """Refuse a folder that holds a person's own data directory, which shows in ids that `clip_id` did not make."""
    tables = _read_tables(folder, (*_WRITTEN, "text", "feats.scp"))
    ids = [line.split()[0] for name in tables.keys() - {"notes"} for line in tables[name].split("\n") if line.strip()]
    if any(tables.values()) and not (ids and all(re.fullmatch(r"\w+-[0-9a-f]{10}", key) for key in ids)):
        raise cannot_replace(folder, list(tables))


def cannot_replace(folder: Path, names: Sequence[str]) -> AacError:
    """Build the error for a data directory whose files `prepare` may not replace."""
    return AacError(
        f"{folder}: prepare did not write {listing(names)} as found there, and will not replace your work. Move the "
        "folder to another name to keep it as a set of your own, or delete it to prepare it anew"
    )


def _read_tables(folder: Path, names: Sequence[str] = _WRITTEN) -> dict[str, str]:
    """Return the text of each of these files that a folder has, by name."""
    return {name: (folder / name).read_bytes().decode(errors="replace") for name in names if (folder / name).is_file()}
