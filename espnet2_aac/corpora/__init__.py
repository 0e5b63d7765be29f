"""One module a corpus, with `download_<name>` and `prepare_<name>`.

What stage 1 learns about a corpus before anything large is fetched.
"""

import json
from dataclasses import dataclass, field


@dataclass
class Survey:
    problems: list[str] = field(default_factory=list)
    download_bytes: int = 0
    sets: dict[str, tuple[int, float]] = field(default_factory=dict)  # clips, and their mean seconds


def read_surveys(lines: str) -> Survey:
    """The surveys of a recipe's corpora, a line of JSON each, as one."""
    whole = Survey()
    for part in (Survey(**json.loads(line)) for line in lines.splitlines() if line.startswith("{")):
        whole.problems += part.problems
        whole.download_bytes += part.download_bytes
        whole.sets |= part.sets
    return whole
