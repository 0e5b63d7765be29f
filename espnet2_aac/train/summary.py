"""`summary.json`, the last file that a training run writes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path, PurePath

from espnet2_aac.fileio import formats

CHECKPOINT_FILE = "checkpoint.pth"
SUMMARY_FILE = "summary.json"
AVERAGES = "*.*.ave*.pth"


def best_checkpoint(criterion: Sequence[str]) -> str:
    """ESPnet's name for the link to the best epoch."""
    return f"{criterion[0]}.{criterion[1]}.best.pth"


def is_average(checkpoint: str) -> bool:
    """ESPnet's names are like `valid.acc.ave.pth` and `valid.acc.ave_5best.pth`."""
    return PurePath(checkpoint).match(AVERAGES)


@dataclass(frozen=True)
class Summary:
    max_epoch: int
    best_epoch: int
    digest: str  # of the best epoch's file
    history: list[dict[str, float]]  # for each epoch, such as {"valid.acc": 0.4}

    def save(self, folder: Path) -> None:
        formats.save("training", folder / SUMMARY_FILE, asdict(self))


def read_summary(folder: Path) -> Summary | None:
    """None unless the run has finished."""
    stored = formats.load_if_whole("training", folder / SUMMARY_FILE)
    return Summary(**stored) if stored and stored.keys() == {field.name for field in fields(Summary)} else None
