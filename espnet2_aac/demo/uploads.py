"""Captions an uploaded file along time, within the limits that the page and the HTTP route share."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.audio.windows import Window, audio_windows
from espnet2_aac.errors import AacError
from espnet2_aac.inference.captioner import Caption, Captioner
from espnet2_aac.inference.subtitles import SUBTITLES, Cue

MAX_MEGABYTES = 200
MAX_MINUTES = 60
MAX_WINDOWS = 720  # of 5 s, in an hour
USERS_AT_ONCE = 2  # the others wait
KEPT_SECONDS = 3600  # an upload is deleted once it is this old


@dataclass(frozen=True)
class Upload:
    """A visitor's file, and how it is to be read."""

    path: Path
    name: str  # by which the visitor knows it; messages never show the path
    window_seconds: float | None  # None is the model's limit
    track: int | None = None

    def windows(self, captioner: Captioner) -> Iterator[Window]:
        """Read the file as windows, and refuse it if it is empty or over a limit."""
        if not self.path.is_file():
            raise AacError(f"{self.name}: was deleted after {KEPT_SECONDS // 60} minutes. Upload it again")
        seconds = captioner.window_length(self.window_seconds)
        with io.FileIO(self.path) as file:
            file.name = self.name  # messages call a file object by its name
            windows = audio_windows(file, seconds, track=self.track, max_total=60 * MAX_MINUTES)
            for number, window in enumerate(windows):
                if window.total_seconds > MAX_WINDOWS * seconds or number >= MAX_WINDOWS:
                    raise AacError(f"{self.name}: has over {MAX_WINDOWS} windows of {seconds:g} s. Choose longer ones")
                yield window


@dataclass(frozen=True)
class Part:
    """A stretch of an upload with its candidate captions, best first. Silence has none."""

    start: float
    end: float
    candidates: list[Caption]

    @property
    def caption(self) -> str | None:
        """The best caption, or None for silence."""
        return self.candidates[0].text if self.candidates else None


@dataclass(frozen=True)
class Timeline:
    """An upload's captions along time: a part for each window, and one for each gap between windows."""

    upload: Upload
    parts: list[Part]
    warnings: tuple[str, ...]

    def subtitles(self, suffix: str) -> str:
        """Return the captions as the text of a subtitle file, `srt` or `vtt`."""
        return "".join(SUBTITLES[suffix](Cue(part.start, part.end, part.caption or "") for part in self.parts))

    def part_at(self, seconds: float) -> Part:
        """Return the part that plays at this time."""
        return next((part for part in self.parts if seconds < part.end), self.parts[-1])


def caption_upload(captioner: Captioner, upload: Upload, on_window: Callable[[Window], None]) -> Timeline:
    """Caption every window of an upload, and call `on_window` with each as it is done."""
    parts, end = [], 0.0
    for window, candidates in next(captioner.caption_each([upload.windows(captioner)], read_ahead=True)):
        on_window(window)
        if window.start > end:
            parts.append(Part(end, window.start, []))
        parts.append(Part(window.start, window.end, [candidate for candidate in candidates if candidate.text]))
        end = window.end
    return Timeline(upload, parts, window.remarks)


def rate_caption(captioner: Captioner, upload: Upload, part: Part, caption: str) -> list[Caption]:
    """Score a visitor's caption and then the candidates of one part, together, since a scorer may compare them."""
    for window in upload.windows(captioner):
        if window.start == part.start:
            return captioner.score(window, [caption, *(candidate.text for candidate in part.candidates)])
    raise AacError(f"{upload.name}: has no sound where the player stands")
