"""Formats captions along time as SubRip (SRT) or WebVTT subtitles."""

import html
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

# SRT has no escapes, and players obey <tags>, {\commands} and \N. These are the full-width forms.
_INERT_IN_SRT = str.maketrans("<>{}\\", "＜＞｛｝＼")


@dataclass(frozen=True)
class Cue:
    """One subtitle: a text and the time for which it is shown."""

    start: float  # seconds
    end: float
    text: str


def merged(cues: Iterable[Cue]) -> Iterator[Cue]:
    """Join neighbouring cues that have the same text, put each text on one line, and drop cues without text."""
    last = None
    for cue in cues:
        cue = replace(cue, text=" ".join(cue.text.split()))
        if not cue.text:
            continue
        if last and (last.end, last.text) == (cue.start, cue.text):
            cue = replace(cue, start=last.start)
        elif last:
            yield last
        last = cue
    if last:
        yield last


def srt(cues: Iterable[Cue]) -> Iterator[str]:
    """Yield the text of a SubRip file, a cue at a time."""
    for number, cue in enumerate(merged(cues), 1):
        yield f"{number}\n{_timing(cue, ',')}\n{cue.text.translate(_INERT_IN_SRT)}\n\n"


def vtt(cues: Iterable[Cue]) -> Iterator[str]:
    """Yield the text of a WebVTT file, a cue at a time."""
    yield "WEBVTT\n\n"
    for cue in merged(cues):
        yield f"{_timing(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n"


SUBTITLES: dict[str, Callable[[Iterable[Cue]], Iterator[str]]] = {"srt": srt, "vtt": vtt}  # by suffix


def _timing(cue: Cue, point: str) -> str:
    """Format a cue's times, as in `00:00:01,500 --> 00:00:03,000`, with `point` before the milliseconds."""
    stamps = (round(1000 * seconds) for seconds in (cue.start, cue.end))
    return " --> ".join(
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}" for ms in stamps
    )
