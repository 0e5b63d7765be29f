"""Shows progress bars on a terminal, and keeps them out of logs."""

import os
import sys
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from tqdm import tqdm

# A local job's output goes to its log, so the launcher names the terminal and the job's line on it.
TERMINAL_VARIABLE = "ESPNET2_AAC_TERMINAL"
LINE_VARIABLE = "ESPNET2_AAC_TERMINAL_LINE"


def progress(items: Iterable[Any] | None, label: str, *, show: bool = True, **options: Any) -> "tqdm":
    """Return a progress bar that shows the time left, and disappears when the work is done.

    Args:
        items: What to iterate over, or None for a bar that the caller updates.
        label: The text before the bar.
        show: If false, or if there is no terminal, nothing is drawn.
        **options: Further arguments for tqdm, such as `total`.
    """
    from tqdm import tqdm  # late, since a rerun starts dozens of commands that show none

    terminal = os.environ.get(TERMINAL_VARIABLE)
    stream = _open_terminal(terminal) if terminal else sys.stderr
    return tqdm(
        items,
        desc=label,
        file=stream,
        disable=not (show and stream.isatty()),
        position=int(os.environ.get(LINE_VARIABLE, 0)),
        leave=False,
        dynamic_ncols=True,
        **options,
    )


@cache
def _open_terminal(path: str) -> TextIO:
    """Open a terminal device for writing, once for all bars."""
    return open(path, "w", encoding="utf-8")
