"""Finding the file that a table's row means."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from espnet2_aac.fileio.containers import SUFFIXES

# Where a clip is there in two formats, as beside the video that it came from, these are meant.
_PREFERRED = (".wav", ".flac", ".ogg", ".mp3")
_TIME = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_TIMED_NAMES = [re.compile(f"(.+)_({_TIME.pattern}){end}") for end in ("", f"_{_TIME.pattern}")]


class NameIndex:
    """Finds a name as written or else, if only one fits, despite what spreadsheets and file systems do to names:
    trimmed spaces, another letter case or Unicode form, a leading `./`, backslashes, a dropped audio suffix."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)

    def find(self, name: str) -> str | None:
        if name in self.names:
            return name
        matches = self._by_stem.get(_stem(_loose(name)), [])
        same_suffix = [match for match in matches if _loose(match) == _loose(name)]
        matches = same_suffix or [match for match in matches if match.lower().endswith(_PREFERRED)] or matches
        return matches[0] if len(matches) == 1 else None

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self.names:
            index[_stem(_loose(name))].append(name)
        return index


@dataclass(frozen=True)
class Excerpt:
    """A clip as AudioCaps' tables give it."""

    video: str  # YouTube's id
    start: str  # seconds, as written
    caption_ids: tuple[str, ...] = ()

    @property
    def start_seconds(self) -> float | None:
        return float(self.start) if re.fullmatch(rf"{_TIME.pattern}(?:[eE][+-]?0?[0-9])?", self.start) else None


class ExcerptIndex:
    """Finds an excerpt among paths, in any folder, under the names that copies of AudioCaps use.

    Those are `<id>` or `Y<id>`, perhaps with `_<start>` or `_<start>_<end>` in seconds or milliseconds,
    and ESPnet's `<audiocap_id>/audio`.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_video: dict[tuple[str, float | None], str] = {}
        self._by_caption: dict[str, str] = {}
        for path in sorted(paths, key=lambda path: path.lower().endswith(_PREFERRED)):  # the last one stays
            folder, name = posixpath.split(path)
            if (stem := _stem(name)) == "audio":
                self._by_caption[posixpath.basename(folder)] = path
            self._by_video[stem, None] = path
            for pattern in _TIMED_NAMES:  # an id too may end in `_<digits>`, so every reading is kept
                if timed := pattern.fullmatch(stem):
                    self._by_video[timed[1], float(timed[2])] = path

    def find(self, excerpt: Excerpt) -> str | None:
        start = excerpt.start_seconds
        times = (None,) if start is None else (start, 1000 * start, None)
        found = [self._by_video.get((prefix + excerpt.video, time)) for time in times for prefix in ("", "Y")]
        return next(filter(None, [*found, *map(self._by_caption.get, excerpt.caption_ids)]), None)


def _loose(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).strip().casefold().replace("\\", "/")
    return posixpath.normpath(name)


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name
