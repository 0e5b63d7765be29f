"""The samples of an audio file to its end, even if it is several files that were joined."""

from collections.abc import Iterator

from espnet2_aac.fileio.containers import split_joined
from espnet2_aac.fileio.sources import Source
from espnet2_aac.fileio.track import Block, Track


class Recording:
    """At the rate that `source` begins with. Close it after use."""

    def __init__(self, source: Source) -> None:
        self.name, self._parts = source.name, split_joined(source)
        self._track, self._open_part = Track(self._parts[0]), 0
        self._lengths: dict[int, int] = {}  # of the parts that have been read to their ends
        self.rate = self._track.rate
        self.is_lossless_mono = self._track.channels == len(self._parts) == 1 and self._track.format in ("wav", "flac")
        self.remarks: list[str] = []  # about the last reading

    def close(self) -> None:
        self._track.close()

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Block]:
        """The frames from `start` to `stop`, or as many of them as there are."""
        self.remarks, before = [], 0
        for number, part in enumerate(self._parts):
            if number not in self._lengths or start < before + self._lengths[number]:
                if number != self._open_part:
                    self._track.close()
                    self._track, self._open_part = Track(part, self.rate), number
                length = yield from self._track.blocks(max(0, start - before), None if stop is None else stop - before)
                self.remarks += [remark for remark in self._track.remarks if remark not in self.remarks]
                if length is None:
                    return
                self._lengths[number] = length
            before += self._lengths[number]
