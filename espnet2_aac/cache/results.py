"""Defines a result, which is something that a step stores, and makes the stale ones, one run at a time.

A result is current while it carries the wanted key and its files are as they were written. It is made whole
(`WholeResult`) or clip by clip (`ShardedResult` in `shards.py`).
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from functools import cache
from pathlib import Path

from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.data.atomic import locked
from espnet2_aac.errors import AacError, NotMadeYet

_warn_once = cache(logging.getLogger(__name__).warning)

type Piece = list[str]  # the ids of the items that a job makes together; empty where a result is made whole
type Work = list[tuple[int, Piece]]  # each piece with the index of its result


class State(Enum):
    """The states of a stored result. A partial one can be used, and each run tries to complete it."""

    STALE = "stale"
    PARTIAL = "partial"
    CURRENT = "current"


class Result(ABC):
    """Something that a step stores in a folder. `begin`, `make` and `finish` make it, in that order."""

    name: str
    stage: int  # the stage that makes it, for messages

    @property
    @abstractmethod
    def folder(self) -> Path:
        """The folder that holds the result."""

    @property
    def lock(self) -> Path:
        """The file that a run locks while it makes this result."""
        return self.folder / f".{self.name}.lock"

    @abstractmethod
    def is_current(self) -> bool:
        """Tell whether the stored result is the wanted one, without writing, fetching or loading a model.

        Raises:
            AacError: if an input that its key covers has not been made.
        """

    def is_partial(self) -> bool:
        """Tell whether a current result lacks a part that another try might make."""
        return False

    def state(self) -> State:
        """Tell whether the result is stale, partial or current."""
        if not self.is_current():
            return State.STALE
        return State.PARTIAL if self.is_partial() else State.CURRENT

    @abstractmethod
    def begin(self) -> list[Piece]:
        """Get ready to make the result, and return the pieces that jobs have to make."""

    @abstractmethod
    def make(self, piece: Piece, device: str) -> None:
        """Make one piece. This runs in a job, perhaps on another machine."""

    def finish(self) -> None:  # noqa: B027
        """Complete the result once every piece is made."""

    def _not_made_yet(self) -> AacError:
        """Return the error that tells the user which stage makes this result."""
        return NotMadeYet(f"{self.folder}: missing, or made with other settings or data", self.stage)


class WholeResult(Result):
    """A result that one job makes whole. A subclass gives its `stamp`, and `write`s its files."""

    @property
    @abstractmethod
    def stamp(self) -> Stamp:
        """The stamp that the result must carry: its key and the names of its files."""

    @abstractmethod
    def write(self, device: str) -> None:
        """Compute the result and write its files."""

    @property
    def folder(self) -> Path:
        """The folder that holds the files and their stamp."""
        return self.stamp.folder

    def is_current(self) -> bool:
        """Tell whether the files carry the wanted key and are unchanged."""
        return self.stamp.is_current()

    def begin(self) -> list[Piece]:
        """Set aside the files that were changed since they were written, and return one empty piece."""
        self.stamp.keep_changed_files()
        return [[]]

    def make(self, piece: Piece, device: str) -> None:
        """Write the result's files between clearing and writing its stamp."""
        with self.stamp.rewriting(keep_changed=False):  # `begin` has kept them
            self.write(device)

    def require(self, editable: Collection[str] = ()) -> None:
        """Raise unless a later stage may read this result. The files that `editable` names may have been changed."""
        if not self.stamp.matches():
            raise self._not_made_yet()
        for path in self.stamp.changed_files():
            if path.name not in editable:
                raise AacError(f"{path}: has changed since it was written. Run stage {self.stage} to make it again")
            _warn_once(f"{path} has changed since it was written, but is used. Stage {self.stage} makes it again")


def bring_up_to_date(
    results: Callable[[], Sequence[Result]],
    run_jobs: Callable[[Work, list[int]], None] | None = None,
    also_locked: Sequence[Path] = (),
) -> Work:
    """Make the results that are stale or partial, and return the work that this took.

    Args:
        results: builds the results from what is on disk at that moment.
        run_jobs: gets the work and the locks' descriptors. By default the work is done here, on the CPU.
        also_locked: further files to lock meanwhile.
    """
    stale = {index: result.lock for index, result in enumerate(results()) if result.state() != State.CURRENT}
    if not stale:
        return []
    with locked([*stale.values(), *also_locked]) as descriptors:
        fresh = results()  # another run may have made them meanwhile
        left = [index for index in stale if fresh[index].state() != State.CURRENT]
        work = [(index, piece) for index in left for piece in fresh[index].begin()]
        if work and run_jobs:
            run_jobs(work, descriptors)
        else:
            for index, piece in work:
                fresh[index].make(piece, "cpu")
        fresh, problems = results(), []
        for result in (fresh[index] for index in left):
            try:
                result.finish()
                if not result.is_current():
                    raise AacError(f"{result.folder}: its inputs changed while it was made. Run the same command again")
            except AacError as error:
                problems.append(str(error))
    if problems:
        raise AacError("\n".join(problems))
    return work
