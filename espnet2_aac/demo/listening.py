"""An upload's captions along time, for the page and its HTTP route alike."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from espnet2_aac.audio.windows import Window, audio_windows
from espnet2_aac.demo.limits import MAX_MINUTES, MAX_WINDOWS
from espnet2_aac.errors import AacError
from espnet2_aac.inference.batches import caption_each, window_length
from espnet2_aac.inference.captioner import Caption, Captioner
from espnet2_aac.inference.subtitles import SUBTITLES, Cue


@dataclass(frozen=True)
class Upload:
    path: Path
    name: str  # by which its user knows it
    window_seconds: float | None  # None is the model's limit


@dataclass(frozen=True)
class Part:
    """One window."""

    start: float
    end: float
    candidates: list[Caption]  # best first; digital silence has none

    @property
    def caption(self) -> str | None:
        return self.candidates[0].text if self.candidates else None


@dataclass(frozen=True)
class Heard:
    upload: Upload
    parts: list[Part]
    warnings: list[str]

    def subtitles(self, suffix: str) -> str:
        return "".join(SUBTITLES[suffix](Cue(part.start, part.end, part.caption or "") for part in self.parts))

    def index_at(self, seconds: float) -> int:
        return max(0, sum(part.start <= seconds for part in self.parts) - 1)


def listen(captioner: Captioner, upload: Upload, watch: Callable[[Window], None]) -> Heard:
    """`watch` sees each window as it is read."""
    spans = []

    def sounding() -> Iterator[Window]:
        for window in _windows(captioner, upload):
            watch(window)
            spans.append((window.start, window.end))
            if not window.is_silent:
                yield window

    with _reporting(upload) as warnings:
        found = {window.start: candidates for window, candidates in next(caption_each(captioner, [sounding()]))}
    return Heard(upload, [Part(start, end, found.get(start, [])) for start, end in spans], warnings)


def rate(captioner: Captioner, heard: Heard, index: int, caption: str) -> list[Caption]:
    """`caption` and then that window's candidates, scored together, since a scorer may compare them."""
    texts = [candidate.text for candidate in heard.parts[index].candidates if candidate.text]
    with _reporting(heard.upload):
        window: Any = next(itertools.islice(_windows(captioner, heard.upload), index, None))
        return captioner.score(window, [caption, *texts])


def _windows(captioner: Captioner, upload: Upload) -> Iterator[Window]:
    seconds = window_length(captioner, upload.window_seconds)
    for window in audio_windows(upload.path, seconds, max_total=60 * MAX_MINUTES):
        if window.total_seconds > MAX_WINDOWS * seconds:
            raise AacError(f"{window.name}: makes over {MAX_WINDOWS} windows of {seconds:g} s. Choose longer ones")
        yield window


class _Warnings(logging.Handler):
    """Those of this thread, which are one user's."""

    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__(logging.WARNING)
        self._thread, self._reword = threading.get_ident(), reword
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self.messages.append(self._reword(record.getMessage()))


@contextmanager
def _reporting(upload: Upload) -> Iterator[list[str]]:
    """Yields the warnings. They and the errors get the upload's name in place of its path on this machine."""

    def reword(message: str) -> str:
        return message.replace(str(upload.path), upload.name)

    logger, handler = logging.getLogger("espnet2_aac"), _Warnings(reword)
    logger.addHandler(handler)
    try:
        yield handler.messages
    except AacError as error:
        raise AacError(reword(str(error))) from error
    finally:
        logger.removeHandler(handler)
