"""The formats of audio files that we read, and what their headers say that FFmpeg keeps to itself.

FFmpeg reads a cut-off file as far as it goes, without complaint.
"""

import re
import struct
from dataclasses import dataclass

from espnet2_aac.fileio.sources import Source

# FFmpeg's demuxers, with their files' usual suffixes. None of these opens another file, as a playlist's would.
FORMATS = {
    "wav": "wav wave bwf rf64",
    "w64": "w64",
    "flac": "flac",
    "mp3": "mp3 mp2",
    "ogg": "ogg oga opus",
    "aiff": "aiff aif aifc",
    "au": "au",
    "caf": "caf",
    "nistsphere": "sph",
    "aac": "aac",
    "mov": "m4a m4b mp4 m4v mov 3gp",
    "matroska": "webm weba mka mkv",
}
SUFFIXES = tuple(f".{suffix}" for suffixes in FORMATS.values() for suffix in suffixes.split())
FORMAT_NAMES = "WAV, FLAC, MP3, Ogg, Opus, AIFF, AAC, MP4 or WebM"

_WAV = (b"RIFF", b"RIFX", b"RF64", b"BW64")
_UNSET_SIZE = 0x7FFF0000  # a streamed WAV declares none, or at least this many bytes
_MAX_CHUNKS = 100_000
_MAX_OGG_PAGE = 65_307


@dataclass(frozen=True)
class Header:
    cut_off: bool = False
    understated: bool = False  # a WAV whose samples go on past their declared size
    joined: bool = False  # WAV files end to end, of which FFmpeg would read one
    chained: bool = False  # Ogg streams end to end, whose timestamps start anew


def is_wav(source: Source) -> bool:
    return source.at(0, 4) in _WAV and source.at(8, 4) == b"WAVE"


def is_flac(source: Source) -> bool:
    return source.at(_after_tags(source), 4) == b"fLaC"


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
    if head[4:8] == b"ftyp":
        return Header(cut_off=_mp4_end(source) > source.size)
    if head.startswith(b"\x1aE\xdf\xa3"):
        return Header(cut_off=_matroska_end(source) > source.size)
    return Header(cut_off=0.99 * _mp3_end(source) > source.size)  # encoders differ on what they count


def _wav(source: Source) -> Header:
    order, position, large = ">" if source.at(0, 4) == b"RIFX" else "<", 12, 0
    for _ in range(_MAX_CHUNKS):
        if len(chunk := source.at(position, 24)) < 8:
            break
        name, size = struct.unpack_from(f"{order}4sI", chunk)
        if name == b"ds64":
            large = int.from_bytes(chunk[16:], "little")
        elif name == b"data":
            end = position + 8 + (large or size)
            if end > source.size:
                return Header(cut_off=bool(large) or size < _UNSET_SIZE)
            after = source.at(end, 4096)
            if after.lstrip(b"\0").startswith(_WAV):
                return Header(joined=True)
            return Header(understated=_are_samples(after, source.size - end, order))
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
    size = 27 + page[26] + sum(page[27 : 27 + page[26]])
    ends_stream = bool(page[5] & 4)
    cut_off = len(page) < size or (len(page) > size and not ends_stream)
    return Header(cut_off=cut_off, chained=page[14:18] != source.at(14, 4))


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
        # Phones append data of their own, so only a box that matters may point past the end.
        if size < 8 or (position + size > source.size and box[4:8] not in (b"mdat", b"moov", b"moof")):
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
