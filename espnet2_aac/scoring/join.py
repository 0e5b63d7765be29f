"""A system's CSV joined to its references by file name."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.errors import AacError, listing
from espnet2_aac.fileio.captions import NameIndex, read_candidates

_MOST_LISTED = 30


def candidates_for(names: Sequence[str], path: Path) -> list[str]:
    """The caption of each name, in that order. Each must be there exactly once, and nothing else."""
    rows, index = read_candidates(path), NameIndex(names)
    matched = [index.find(row.name) for row in rows]
    counts = Counter(matched)
    problems = {
        "missing": [name for name in names if not counts[name]],
        "extra": [row.name for row, name in zip(rows, matched, strict=True) if name is None],
        "doubled": [name for name in names if counts[name] > 1],
    }
    if lines := [f"  {len(found)} {kind}: {listing(found, _MOST_LISTED)}" for kind, found in problems.items() if found]:
        raise AacError(
            "\n".join([f"{path}: does not have exactly one caption for each of the {len(names)} files", *lines])
        )
    captions = {name: row.captions[0] for row, name in zip(rows, matched, strict=True)}
    return [captions[name] for name in names]
