"""The formats of audio files that we read, and what their headers say that FFmpeg keeps to itself.

FFmpeg reads a cut-off file as far as it goes, without complaint.
"""

import itertools
import re
import struct
from dataclasses import dataclass

from espnet2_aac.audio.sources import Source

_WAV = (b"RIFF", b"RIFX", b"RF64", b"BW64")
_FILE_START = re.compile(rb"\0??((?:RIFF|RF64)....WAVE|FORM....AIF|....ftyp|\x1aE\xdf\xa3)", re.DOTALL)
_UNSET_SIZE = 0x7FFF0000  # a streamed WAV declares none, or at least this many bytes
_MAX_CHUNKS = 100_000
_MAX_OGG_PAGE = 65_307


@dataclass(frozen=True)
class Header:
    cut_off: bool = False
    understated: bool = False  # a WAV whose samples go on past their declared size
    end: int = 0  # where it says that the file ends, if it does


def is_wav(source: Source) -> bool:
    return source.at(0, 4) in _WAV and source.at(8, 4) == b"WAVE"


def is_flac(source: Source) -> bool:
    return source.at(_after_tags(source), 4) == b"fLaC"


def split_joined(source: Source) -> list[Source]:
    """The files that `source` holds end to end, as `cat` or a radio's recorder leaves them.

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
    head = source.at(0, 24)
    if is_wav(source):
        return _wav(source)
    if head.startswith(b"OggS"):
        return _ogg(source)
    if head.startswith(b"riff"):  # Wave64
        declared = int.from_bytes(head[16:], "little")
        return Header(cut_off=source.size < declared < 1 << 62)
    if head.startswith(b"caff"):
        return Header(cut_off=_caf_end(source) > source.size)
    if head.startswith(b"FORM"):  # AIFF, whose samples are counted once they are read
        return Header(end=8 + int.from_bytes(head[4:8]))
    if head[4:8] == b"ftyp" or head.startswith(b"\x1aE\xdf\xa3"):
        end = _mp4_end(source) if head[4:8] == b"ftyp" else _matroska_end(source)
        return Header(cut_off=end > source.size, end=end)
    return Header(cut_off=0.99 * _mp3_end(source) > source.size)  # encoders differ on what they count


def _wav(source: Source) -> Header:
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
    """Whether what follows a WAV's declared samples is more of them, not chunks, a tag or padding."""
    if left <= 4096 or re.match(rb"\0?(ID3|TAG|APETAGEX|LIST|id3 )", after):
        return False
    chunk = re.match(rb"\0?[\w ]{4}(.{4})", after, re.DOTALL)
    return not (chunk and struct.unpack(f"{order}I", chunk[1])[0] <= left) and (left > 65_536 or any(after))


def _ogg(source: Source) -> Header:
    tail = source.at(max(0, source.size - 2 * _MAX_OGG_PAGE), 2 * _MAX_OGG_PAGE)
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if not page.startswith(b"OggS") or len(page) < 27:
        return Header(cut_off=True)
    size, ends_stream = _page_size(page), bool(page[5] & 4)
    return Header(cut_off=len(page) < size or (len(page) > size and not ends_stream))


def _ogg_starts(source: Source) -> list[int]:
    """Where a page begins a stream, unless it follows another such: those are the tracks of one file."""
    starts, after_last, step = [0], 0, 1 << 16
    for base in range(0, source.size, step):
        for page in re.finditer(b"OggS\0\2", source.at(base, step + 5)):
            if (position := base + page.start()) != after_last:
                starts.append(position)
            after_last = position + _page_size(source.at(position, 27 + 255))
    return starts


def _page_size(page: bytes) -> int:
    segments = sum(page[26:27])
    return 27 + segments + sum(page[27 : 27 + segments])


def _caf_end(source: Source) -> int:
    position = 8
    for _ in range(_MAX_CHUNKS):
        if len(chunk := source.at(position, 12)) < 12 or (size := struct.unpack(">4xq", chunk)[0]) < 0:
            break
        position += 12 + size
    return position


def _mp4_end(source: Source) -> int:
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
    """Where the segment ends; 0 if it was streamed, which sets every bit of its size."""
    head = source.at(0, 256)
    start = head.find(b"\x18S\x80g") + 4
    if not 4 <= start < len(head) or not head[start]:
        return 0
    width = 9 - head[start].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(head[start : start + width]) & unknown
    return 0 if size == unknown else start + width + size


def _mp3_end(source: Source) -> int:
    """By the Xing header in its first frame; 0 without one."""
    frame = source.at(_after_tags(source), 64)
    xing = re.match(rb"\xff.{12,37}?(?:Xing|Info)\0\0\0(.)(.{8})", frame, re.DOTALL)
    if not xing or not xing[1][0] & 2:
        return 0
    return int.from_bytes(xing[2][4:] if xing[1][0] & 1 else xing[2][:4])


def _after_tags(source: Source) -> int:
    position = 0
    while (tag := source.at(position, 10)).startswith(b"ID3") and len(tag) == 10:
        position += 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(tag[6:]))
    return position
