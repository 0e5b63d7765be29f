"""What stage 1 learns about a corpus before anything large is fetched."""

from dataclasses import dataclass, field


@dataclass
class Survey:
    problems: list[str] = field(default_factory=list)
    download_bytes: int = 0
    sets: dict[str, tuple[int, float]] = field(default_factory=dict)  # clips, and their mean seconds
