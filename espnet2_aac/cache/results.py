"""An output: something that a step stores, that knows whether it is current, and that one run at a time makes.

There is one way to be stale. What is stored carries a digest of the settings and inputs that made it, and is current
while that digest is the wanted one and its files are as they were written.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path

from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.data.atomic import locked
from espnet2_aac.errors import AacError, NotMadeYet

logger = logging.getLogger(__name__)

type Piece = list[str]  # the ids of the clips that a job makes together; empty where an output is made whole
type Work = list[tuple[int, Piece]]  # each piece with the index of its output

_MAX_KEPT_BYTES = 10**8


class Result(ABC):
    name: str

    @property
    @abstractmethod
    def folder(self) -> Path: ...

    @property
    def lock(self) -> Path:
        return self.folder / f".{self.name}.lock"

    @abstractmethod
    def is_current(self) -> bool:
        """Only a question: it writes and fetches nothing, and loads no model. Raises if an input is not there."""

    def begin(self) -> list[Piece]:
        """What jobs have to make."""
        return [[]]

    @abstractmethod
    def make(self, piece: Piece, device: str) -> None:
        """Runs in a job, perhaps on another machine."""

    def finish(self) -> None:  # noqa: B027
        """Runs once every piece is made."""


class WholeResult(Result):
    """Made whole by one job, which writes its stamp last."""

    stage: int  # that makes it, for messages

    @property
    @abstractmethod
    def stamp(self) -> Stamp: ...

    @abstractmethod
    def write(self, device: str) -> None: ...

    def is_current(self) -> bool:
        return self.stamp.is_current()

    def begin(self) -> list[Piece]:
        for path in self.stamp.changed_files():
            kept = ""
            if path.stat().st_size < _MAX_KEPT_BYTES:  # it may have been edited on purpose
                kept = f", and kept as {path.replace(path.with_name(f'{path.name}.changed')).name}"
            logger.warning("%s has changed since it was written, so it is made again%s", path, kept)
        return [[]]

    def make(self, piece: Piece, device: str) -> None:
        stamp = self.stamp
        stamp.clear()
        self.write(device)
        stamp.write()

    def require(self, editable: Collection[str] = ()) -> None:
        """For the stages that read it. Of the files that users may edit, a change is only mentioned."""
        if not self.stamp.matches():
            raise NotMadeYet(f"{self.folder}: missing, or made with other settings or data", self.stage)
        for path in self.stamp.changed_files():
            if path.name not in editable:
                raise AacError(f"{path}: has changed since it was written. Run stage {self.stage} to make it again")
            _mention_edit(path, self.stage)


@cache  # once a process
def _mention_edit(path: Path, stage: int) -> None:
    logger.warning("%s has changed since it was written, and is used as it is. Stage %d makes it again", path, stage)


def bring_up_to_date(
    outputs: Callable[[], Sequence[Result]],
    run_jobs: Callable[[Work, list[int]], None] | None = None,
    also_locked: Sequence[Path] = (),
) -> Work:
    """Make what is stale, and return the work that this took.

    Args:
        outputs: builds them from what is on disk at that moment.
        run_jobs: gets the work and the locks' descriptors. By default the work is done here, on the CPU.
    """
    stale = {index: output.lock for index, output in enumerate(outputs()) if not output.is_current()}
    if not stale:
        return []
    with locked([*stale.values(), *also_locked]) as descriptors:
        fresh = outputs()  # another run may have made them meanwhile
        left = [index for index in stale if not fresh[index].is_current()]
        work = [(index, piece) for index in left for piece in fresh[index].begin()]
        if work and run_jobs:
            run_jobs(work, descriptors)
        else:
            for index, piece in work:
                fresh[index].make(piece, "cpu")
        fresh, problems = outputs() if work else fresh, []
        for output in (fresh[index] for index in left):
            try:
                output.finish()
                if not output.is_current():
                    raise AacError(f"{output.folder}: its inputs changed while it was made. Run the same command again")
            except AacError as error:
                problems.append(str(error))
    if problems:
        raise AacError("\n".join(problems))
    return work
