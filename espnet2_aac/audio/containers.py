"""Opens the bytes of an audio file, and reads the two facts that FFmpeg does not report from its container.

FFmpeg reads a cut-off file as far as it goes, without complaint, and stops after the first of several joined files.
Both show only in the sizes that the container declares. Everything else about a format is left to FFmpeg.
"""

import io
import itertools
import os
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

from espnet2_aac.errors import AacError

type Encoded = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

STANDARD_INPUT = "-"

_WAV = (b"RIFF", b"RIFX", b"RF64", b"BW64")
_FILE_START = re.compile(rb"\0??((?:RIFF|RF64)....WAVE|FORM....AIF|....ftyp|\x1aE\xdf\xa3)", re.DOTALL)
_UNSET_SIZE = 0x7FFF0000  # a streamed WAV declares none, or at least this many bytes
_MAX_CHUNKS = 100_000
_MAX_OGG_PAGE = 65_307
# The size of the whole file, as ASF's File Properties object and FLV's metadata declare it.
_ASF_SIZE = re.compile(rb"0&\xb2u.*?\xa1\xdc\xab\x8cG\xa9\xcf\x11.{32}(.{8})", re.DOTALL)
_FLV_SIZE = re.compile(rb"FLV.*?\x08filesize\0(.{8})", re.DOTALL)


class Source:
    """A read-only file object over `size` bytes of a seekable stream, from `start` on. Messages call it `name`."""

    def __init__(self, stream: IO[bytes], name: str, start: int, size: int) -> None:
        self.name, self.size = name, size
        self._stream, self._start, self._position = stream, start, 0

    def at(self, position: int, count: int) -> bytes:
        """Return up to `count` bytes from `position` on, without moving the reading position."""
        if not 0 <= position < self.size:
            return b""
        self._stream.seek(self._start + position)
        return self._stream.read(min(count, self.size - position))

    def part(self, start: int, size: int) -> "Source":
        """Return `size` of these bytes, from `start` on, as a source with a reading position of its own."""
        return Source(self._stream, self.name, self._start + start, size)

    def read(self, count: int) -> bytes:
        """Read up to `count` bytes from the reading position, and move it past them."""
        data = self.at(self._position, count)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move the reading position as a file does, and return it, or -1 if it would lie before the start."""
        position = (0, self._position, self.size)[whence] + offset
        if position < 0:
            return -1  # as FFmpeg expects; PyAV would print an exception
        self._position = position
        return position

    def tell(self) -> int:
        """Return the reading position in bytes."""
        return self._position


@contextmanager
def open_source(audio: Encoded, offset: int | None = None) -> Iterator[Source]:
    """Open the bytes of one audio file so that they can be read more than once.

    Args:
        audio: a path, `-` for standard input, bytes, or a binary file object, which is read from where it stands.
            What cannot seek, such as a pipe, is first copied to a temporary file.
        offset: where the audio begins, if `audio` is a Kaldi ark.

    Raises:
        AacError: if the file is missing, unreadable or empty.
    """
    with ExitStack() as stack:
        stream, name = _open_stream(audio, stack)
        if not (hasattr(stream, "seekable") and stream.seekable()):
            shutil.copyfileobj(stream, copy := stack.enter_context(tempfile.TemporaryFile()))
            stream = copy
            stream.seek(0)
        start = stream.tell()
        stream.seek(0, os.SEEK_END)
        source = Source(stream, name if offset is None else f"{name}:{offset}", start, stream.tell() - start)
        if source.size <= 0:
            raise AacError(f"{name}: " + ("the file object stands at its end" if start else "the file is empty"))
        yield source if offset is None else _ark_entry(source, offset)


@dataclass(frozen=True)
class Header:
    """What the sizes that a container declares say about its file."""

    cut_off: bool = False  # the file is shorter than it declares
    understated: bool = False  # a WAV whose samples go on past their declared size
    end: int = 0  # the declared end of the file in bytes, where another file may begin; 0 if unknown


def is_wav(source: Source) -> bool:
    """Tell from its first bytes whether a file is a WAV, in any of that format's variants."""
    return source.at(0, 4) in _WAV and source.at(8, 4) == b"WAVE"


def split_joined(source: Source) -> list[Source]:
    """Split `source` into the files that it holds end to end, as `cat` or a radio recorder leaves them.

    FFmpeg would stop after the first, or lose count of the time. It does read through joined MP3s and FLACs.
    """
    if source.at(0, 4) == b"OggS":
        starts = _ogg_starts(source)
    else:
        starts = [0]
        while end := read_header(source.part(starts[-1], source.size - starts[-1])).end:
            if not (following := _FILE_START.match(source.at(starts[-1] + end, 16))):
                break
            starts.append(starts[-1] + end + following.start(1))
    return [source.part(start, stop - start) for start, stop in itertools.pairwise([*starts, source.size])]


def read_header(source: Source) -> Header:
    """Compare the sizes that the container declares with the file. A format that is not named here passes."""
    head = source.at(0, 4096)
    if is_wav(source):
        return _wav_header(source)
    if head.startswith(b"OggS"):
        return Header(cut_off=_ogg_is_cut_off(source))
    if head.startswith(b"riff"):  # Wave64
        declared = int.from_bytes(head[16:24], "little")
        return Header(cut_off=source.size < declared < 1 << 62)
    if head[8:12] == b"AVI ":
        return Header(cut_off=source.size < 8 + int.from_bytes(head[4:8], "little") < _UNSET_SIZE)
    if size := _ASF_SIZE.match(head):
        return Header(cut_off=source.size < 0.99 * int.from_bytes(size[1], "little"))  # its index may be missing
    if size := _FLV_SIZE.match(head):
        return Header(cut_off=source.size < 0.99 * struct.unpack(">d", size[1])[0])
    if head.startswith(b"caff"):
        return Header(cut_off=_caf_end(source) > source.size)
    if head.startswith(b"FORM"):  # AIFF, whose samples are counted once they are read
        return Header(end=8 + int.from_bytes(head[4:8]))
    if head[4:8] == b"ftyp" or head.startswith(b"\x1aE\xdf\xa3"):
        end = _mp4_end(source) if head[4:8] == b"ftyp" else _matroska_end(source)
        return Header(cut_off=end > source.size, end=end)
    return Header()


def _wav_header(source: Source) -> Header:
    """Find a WAV's data chunk and compare its declared size with the bytes that follow."""
    order, position, large = ">" if source.at(0, 4) == b"RIFX" else "<", 12, 0
    (riff_size,) = struct.unpack(f"{order}I", source.at(4, 4))
    for _ in range(_MAX_CHUNKS):
        if len(chunk := source.at(position, 24)) < 8:
            break
        name, size = struct.unpack_from(f"{order}4sI", chunk)
        if name == b"ds64":
            riff_size, large = int.from_bytes(chunk[8:16], "little"), int.from_bytes(chunk[16:], "little")
        elif name == b"data":
            end = position + 8 + (large or size)
            if end > source.size:
                return Header(cut_off=bool(large) or size < _UNSET_SIZE)
            understated = _are_samples(source.at(end, 4096), source.size - end, order)
            return Header(understated=understated, end=max(end, 8 + riff_size))
        position += 8 + size + size % 2
    return Header()


def _are_samples(after: bytes, left: int, order: str) -> bool:
    """Tell whether the bytes `after` a WAV's declared samples are more samples, not chunks, a tag or padding."""
    if left <= 4096 or re.match(rb"\0?(ID3|TAG|APETAGEX|LIST|id3 )", after):
        return False
    chunk = re.match(rb"\0?[\w ]{4}(.{4})", after, re.DOTALL)
    return not (chunk and struct.unpack(f"{order}I", chunk[1])[0] <= left) and (left > 65_536 or any(after))


def _ogg_is_cut_off(source: Source) -> bool:
    """Tell whether the last page of an Ogg file is incomplete."""
    tail = source.at(max(0, source.size - 2 * _MAX_OGG_PAGE), 2 * _MAX_OGG_PAGE)
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if not page.startswith(b"OggS") or len(page) < 27:
        return True
    size, ends_stream = _ogg_page_size(page), bool(page[5] & 4)
    return len(page) < size or (len(page) > size and not ends_stream)


def _ogg_starts(source: Source) -> list[int]:
    """Return the byte positions at which the files of a chained Ogg begin.

    Each has a page that begins a stream. Several such pages in a row are the tracks of one file.
    """
    starts, after_last, step = [0], 0, 1 << 16
    for base in range(0, source.size, step):
        for page in re.finditer(b"OggS\0\2", source.at(base, step + 5)):
            if (position := base + page.start()) != after_last:
                starts.append(position)
            after_last = position + _ogg_page_size(source.at(position, 27 + 255))
    return starts


def _ogg_page_size(page: bytes) -> int:
    """Return the size in bytes of the Ogg page that begins with `page`."""
    segments = sum(page[26:27])
    return 27 + segments + sum(page[27 : 27 + segments])


def _caf_end(source: Source) -> int:
    """Return the byte position at which the last chunk of a CAF file says that it ends."""
    position = 8
    for _ in range(_MAX_CHUNKS):
        if len(chunk := source.at(position, 12)) < 12 or (size := struct.unpack(">4xq", chunk)[0]) < 0:
            break
        position += 12 + size
    return position


def _mp4_end(source: Source) -> int:
    """Return the byte position at which the last box of an MP4 file says that it ends."""
    position = 0
    for _ in range(_MAX_CHUNKS):
        box = source.at(position, 16)
        size = int.from_bytes(box[:4])
        size = int.from_bytes(box[8:]) if size == 1 else size
        if size < 8 or (position and box[4:8] == b"ftyp"):
            break
        # Phones append data of their own, so only a box that matters may point past the end.
        if position + size > source.size and box[4:8] not in (b"mdat", b"moov", b"moof"):
            break
        position += size
    return position


def _matroska_end(source: Source) -> int:
    """Return the declared end of a Matroska file in bytes, or 0 if it was streamed and so declares none."""
    head = source.at(0, 256)
    start = head.find(b"\x18S\x80g") + 4
    if not 4 <= start < len(head) or not head[start]:
        return 0
    width = 9 - head[start].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(head[start : start + width]) & unknown
    return 0 if size == unknown else start + width + size


def _open_stream(audio: object, stack: ExitStack) -> tuple[IO[bytes], str]:
    """Return a binary stream of `audio` and its name for messages. `stack` closes a file that is opened here."""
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
    """Return the audio file that begins at `offset` in a Kaldi ark.

    Kaldi stores a WAV as it is. kaldiio, and so ESPnet, puts `AUDIO` and a length before any other format.
    """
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
