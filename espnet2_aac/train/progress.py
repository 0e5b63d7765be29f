"""How far a training is. Its job stores that, and whoever started the job shows it, on whatever machine."""

import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import TextIO

from espnet2_aac.data import formats

PROGRESS_FILE = ".progress.json"

_UPDATE_SECONDS = 1.0
_PLAIN_LINE_SECONDS = 300.0  # within a long epoch, where there is no terminal
_SHOWN = {"loss": "loss {:.3f}", "acc": "accuracy {:.1%}", "cider_d": "CIDEr-D {:.1%}"}


@dataclass(frozen=True)
class Moment:
    epoch: int
    max_epoch: int
    share: float  # of the epoch's batches
    loss: float  # the epoch's mean so far
    seconds_left: float  # of the phase, if no patience ends it early
    valid: dict[str, float] = field(default_factory=dict)  # once the epoch has been validated

    def __str__(self) -> str:
        where = "" if self.valid else ", validating" if self.share == 1 else f", {self.share:.0%}"
        valid = ", ".join(form.format(self.valid[name]) for name, form in _SHOWN.items() if name in self.valid)
        parts = [f"loss {self.loss:.3f}", *[f"validation {valid}"] * bool(valid)]
        parts += [f"{timedelta(seconds=round(self.seconds_left))} left"] * (self.seconds_left > 0)
        return f"epoch {self.epoch}/{self.max_epoch}{where}: {'; '.join(parts)}"


type Progress = Sequence[Moment]  # since the job began: the end of each epoch, and then the present


def save_progress(folder: Path, progress: Progress) -> None:
    formats.save("training", folder / PROGRESS_FILE, {"moments": list(map(asdict, progress))})


def read_progress(folder: Path) -> Progress:
    try:
        stored = formats.load_if_whole("training", folder / PROGRESS_FILE)
    except OSError:  # NFS, while the file is replaced. The next look will find it
        return []
    return [Moment(**moment) for moment in stored["moments"]] if stored else []


class Tracker:
    """In the job. It tells its `listeners` about once a second, and after each epoch."""

    def __init__(self, max_epoch: int, batches: int, listeners: Sequence[Callable[[Progress], None]]) -> None:
        self._max_epoch, self._batches, self._listeners = max_epoch, batches, listeners
        self._finished: list[Moment] = []
        self._began, self._told, self._done = time.monotonic(), 0.0, 0

    def passing[T](self, batches: Iterable[T], epoch: int, loss: Callable[[], float]) -> Iterator[T]:
        if not self._done:
            self._began = time.monotonic()
        for done, batch in enumerate(batches, 1):
            yield batch
            self._done += 1
            if done == self._batches or time.monotonic() - self._told >= _UPDATE_SECONDS:
                share = done / self._batches
                self._now = Moment(epoch, self._max_epoch, share, loss(), self._seconds_left(epoch - 1 + share))
                self._tell([*self._finished, self._now])

    def validated(self, statistics: Mapping[str, float]) -> None:
        valid = {name: statistics[name] for name in _SHOWN if name in statistics}
        self._finished.append(replace(self._now, valid=valid, seconds_left=self._seconds_left(self._now.epoch)))
        self._tell(self._finished)

    def _seconds_left(self, epochs_done: float) -> float:
        return (time.monotonic() - self._began) / self._done * self._batches * (self._max_epoch - epochs_done)

    def _tell(self, progress: Progress) -> None:
        self._told = time.monotonic()
        for listener in self._listeners:
            listener(progress)


class Display:
    """A line for each epoch. A terminal also has one that moves."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream, self._epoch, self._printed = stream or sys.stderr, 0, time.monotonic()

    def __call__(self, progress: Progress) -> None:
        for moment in progress:
            if moment.epoch <= self._epoch:
                continue
            if moment.valid:
                self._epoch = moment.epoch
                self._print(moment)
            elif self._stream.isatty():
                line = f"    {moment}"[: shutil.get_terminal_size().columns - 1]
                print(f"\033[K{line}", end="\r", file=self._stream, flush=True)
            elif time.monotonic() - self._printed >= _PLAIN_LINE_SECONDS:
                self._print(moment)

    def clear(self) -> None:
        if self._stream.isatty():
            print("\033[K", end="", file=self._stream, flush=True)

    def _print(self, moment: Moment) -> None:
        self.clear()
        print(f"    {moment}", file=self._stream, flush=True)
        self._printed = time.monotonic()
