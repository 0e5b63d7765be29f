"""The bytes of one audio file, wherever they come from, as a stream that can be read more than once."""

import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from espnet2_aac.errors import AacError

type Encoded = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Source

STANDARD_INPUT = "-"


class Source:
    """`size` bytes of a seekable stream, from `start` on. Messages call them `name`."""

    def __init__(self, stream: IO[bytes], name: str, start: int, size: int) -> None:
        self.name, self.size = name, size
        self._stream, self._start, self._position = stream, start, 0

    def at(self, position: int, count: int) -> bytes:
        if not 0 <= position < self.size:
            return b""
        self._stream.seek(self._start + position)
        return self._stream.read(min(count, self.size - position))

    def part(self, start: int, size: int) -> "Source":
        return Source(self._stream, self.name, self._start + start, size)

    def read(self, count: int) -> bytes:
        data = self.at(self._position, count)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self.size)[whence] + offset
        if position < 0:
            return -1  # as FFmpeg expects; PyAV would print an exception
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


@contextmanager
def open_source(audio: Encoded, offset: int | None = None) -> Iterator[Source]:
    """A path, `-`, bytes, or a file object from where it stands. `offset` is that of an entry in a Kaldi ark.

    What cannot seek, such as a pipe, is copied to a temporary file first.
    """
    if isinstance(audio, Source):
        yield audio
        return
    with ExitStack() as stack:
        stream, name = _stream(audio, stack)
        if not (hasattr(stream, "seekable") and stream.seekable()):
            shutil.copyfileobj(stream, copy := stack.enter_context(tempfile.TemporaryFile()))
            (stream := copy).seek(0)
        start = stream.tell()
        stream.seek(0, os.SEEK_END)
        source = Source(stream, name if offset is None else f"{name}:{offset}", start, stream.tell() - start)
        if source.size <= 0:
            raise AacError(f"{name}: " + ("the file object stands at its end" if start else "the file is empty"))
        yield source if offset is None else _ark_entry(source, offset)


def _stream(audio: object, stack: ExitStack) -> tuple[IO[bytes], str]:
    if isinstance(audio, str) and audio == STANDARD_INPUT:
        return sys.stdin.buffer, "standard input"
    if isinstance(audio, str | os.PathLike):
        name = os.fsdecode(audio)
        try:
            return stack.enter_context(open(audio, "rb")), name
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError) as error:
            raise AacError(f"{name}: no such audio file") from error
        except OSError as error:
            raise AacError(f"{name}: {error.strerror}") from error
    if isinstance(audio, bytes | bytearray | memoryview):
        return io.BytesIO(audio), "the audio"
    name = given if isinstance(given := getattr(audio, "name", None), str) else "the audio"
    try:
        if isinstance(audio.read(0), bytes):  # type: ignore[attr-defined]
            return audio, name  # type: ignore[return-value]
    except (OSError, ValueError) as error:
        raise AacError(f"{name}: the file object cannot be read ({error})") from error
    raise AacError(f"{name}: the file object gives text; open it with the mode 'rb'")


def _ark_entry(ark: Source, offset: int) -> Source:
    """Kaldi stores a WAV as it is. kaldiio, and so ESPnet, puts `AUDIO` and a length before any other format."""
    head = ark.at(offset, 16)
    if head.startswith(b"RIFF"):
        start, size = offset, 8 + int.from_bytes(head[4:8], "little")
    elif head.startswith(b"AUDIO") and len(head) > 5:
        start, size = offset + 6 + head[5], int.from_bytes(head[6 : 6 + head[5]], "little")
    else:
        raise AacError(f"{ark.name}: no audio begins at this offset")
    if start + size > ark.size:
        raise AacError(f"{ark.name}: the file is cut off; copy or download it again")
    return ark.part(start, size)
