"""What `caption` writes: for each format, the text of one input, a piece at a time."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from espnet2_aac.bin.arguments import Input
from espnet2_aac.data.captions import format_candidates
from espnet2_aac.data.tables import format_csv
from espnet2_aac.inference.subtitles import SUBTITLES, Cue

if TYPE_CHECKING:
    from espnet2_aac.audio.windows import Window
    from espnet2_aac.inference.captioner import Caption

logger = logging.getLogger(__name__)

type Captioned = Iterable[tuple["Window", list["Caption"]]]  # each window's candidates, best first

_FORMULA = ("=", "+", "-", "@")  # a spreadsheet computes a cell that begins with one


@dataclass(frozen=True)
class Format:
    write: Callable[[Input, Captioned], Iterator[str]]
    header: str = ""
    key: Callable[[Input], str] | None = None  # which no two inputs may share


def _lines(audio: Input, captioned: Captioned) -> Iterator[str]:
    for window, (best, *_) in captioned:
        span = "" if window.is_whole else f"{window.start:.1f}-{window.end:.1f} s\t"
        yield f"{escaped(audio.label)}\t{span}{escaped(best.text)}\n"


def _json(audio: Input, captioned: Captioned) -> Iterator[str]:
    for window, candidates in captioned:
        listed = [{k: v for k, v in asdict(c).items() if k not in ("start", "end")} for c in candidates]
        line = {"file": audio.label, "start": window.start, "end": window.end, "caption": candidates[0].text}
        yield json.dumps(line | {"candidates": listed}) + "\n"


def _csv(audio: Input, captioned: Captioned) -> Iterator[str]:
    name = "./" * audio.name.startswith(_FORMULA) + escaped(audio.name)  # still the same path
    for window, (best, *_) in captioned:
        _mention_windows(audio, window)
        fragment = "" if window.is_whole else f"#t={window.start:.2f},{window.end:.2f}"
        yield format_csv([(name + fragment, "'" * best.text.startswith(_FORMULA) + escaped(best.text))])


def _kaldi(audio: Input, captioned: Captioned) -> Iterator[str]:
    for window, (best, *_) in captioned:
        _mention_windows(audio, window)
        span = "" if window.is_whole else f"-{round(100 * window.start):07}-{round(100 * window.end):07}"
        yield f"{_kaldi_id(audio)}{span} {escaped(best.text)}\n"


def _subtitles(suffix: str) -> Format:
    def write(_: Input, captioned: Captioned) -> Iterator[str]:
        return SUBTITLES[suffix](Cue(window.start, window.end, best.text) for window, (best, *_) in captioned)

    return Format(write, key=lambda audio: f"{audio.id.replace('/', '_')}.{suffix}")  # the file's name


def _kaldi_id(audio: Input) -> str:
    return escaped(re.sub(r"\s", "_", audio.id))


def _mention_windows(audio: Input, window: "Window") -> None:
    if window.start == 0 and not window.is_whole:
        logger.warning("%s: is longer than a window, so each of its windows gets a line, with its times", audio.label)


def escaped(text: str) -> str:
    """On one line, and without a tab."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda control: repr(control[0])[1:-1], text)


FORMATS = {
    "lines": Format(_lines),
    "json": Format(_json),
    **{suffix: _subtitles(suffix) for suffix in SUBTITLES},
    "csv": Format(_csv, format_candidates([]), lambda audio: audio.name),
    "kaldi": Format(_kaldi, key=_kaldi_id),
}
