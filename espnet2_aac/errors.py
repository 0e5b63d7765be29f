"""The error that a user can mend, and how failures are worded."""

import difflib
import errno
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MEMORY_ADVICE = (
    "In training, lower batch_size and raise accum_grad to match, in the fine-tuning config too. In decoding, "
    "lower batch_size in the inference config, or --inference_nj. Elsewhere, lower --nj"
)
_MOST_COMPARED = 600


class AacError(Exception):
    """Bad input or a missing resource. Commands print its message without a traceback."""


class NotMadeYet(AacError):
    """An input that an earlier stage has to make."""

    def __init__(self, cause: str, stage: int, alternative: str = "") -> None:
        super().__init__(f"{cause}. Run stage {stage} first{alternative}")
        self.cause = cause


def closest(word: str, known: Iterable[str]) -> str:
    """` (closest: 'x')` if something in `known` resembles `word`, else nothing."""
    known = list(known)
    if len(known) > _MOST_COMPARED:  # difflib takes seconds for 100,000, so it gets those that share a rare piece
        text = "\n".join(known)
        counts = {
            piece: text.count(piece) for start in range(0, len(word[:200]), 2) if (piece := word[start : start + 5])
        }
        rarest = sorted(filter(counts.get, counts), key=counts.__getitem__)[:3]
        known = [name for piece in rarest for name in [n for n in known if piece in n][: _MOST_COMPARED // 3]]
    matches = difflib.get_close_matches(word, known, n=1)
    return f" (closest: {matches[0]!r})" if matches else ""


def listing(items: Iterable[object], most: int = 10) -> str:
    """The first few items, quoted, and how many more there are."""
    items = list(items)
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(repr(item) for item in items[:most]) + more


def first_line(error: BaseException) -> str:
    """The gist of a library's exception."""
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)


def explain(error: BaseException) -> str | None:
    """The message for a failure that is no bug of ours, or None."""
    cause: BaseException | None = error
    while cause is not None:  # torch.save, for one, hides a full disk behind an error of its own
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            where = f" while writing {cause.filename}" if cause.filename else ""
            return f"the disk is full{where}. Free some space and run the same command again; it goes on from here"
        if isinstance(cause, MemoryError) or re.search("out of memory|can't allocate memory", str(cause)):
            return f"out of memory. {MEMORY_ADVICE}"
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, AacError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return None


@contextmanager
def reporting_errors() -> Iterator[None]:
    """End the process with one message, and no traceback, for any failure that `explain` knows."""
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        raise SystemExit(1) from None
