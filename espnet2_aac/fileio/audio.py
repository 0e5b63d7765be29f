"""Audio files as mono float32 at a wanted rate."""

import hashlib
import io
import itertools
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.atomic import write_bytes

type Wave = NDArray[np.float32]

_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
MIN_SECONDS = 0.2
MAX_CLIP_SECONDS = 600  # of a clip in a corpus; `read_windows` has no limit
MAX_SAMPLE_RATE = 768_000

_BLOCK_FRAMES = 1 << 16
_UNSET_SIZE = 0x7FFF0000  # a streamed WAV declares at least this many bytes


@dataclass(frozen=True)
class Window:
    start: float  # seconds
    end: float
    wave: Wave


def audio_files(folder: Path) -> Iterator[Path]:
    """Every audio file under `folder`, in a fixed order, without the `._*` files that macOS leaves."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if os.path.realpath(Path(parent, name)) not in visited)
        for name in sorted(names):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("._"):
                yield Path(parent, name)


def read_audio(path: Path, sample_rate: int, span: tuple[float, float] | None = None) -> Wave:
    """A whole clip, or its `span` in seconds."""
    with _open(path) as file:
        start, stop = 0, file.frames
        if span is not None:
            start, stop = (min(round(seconds * file.samplerate), file.frames) for seconds in span)
            file.seek(start)
        seconds = (stop - start) / file.samplerate
        if seconds > MAX_CLIP_SECONDS:
            raise AacError(f"{path}: {seconds:.0f} s is over the limit of {MAX_CLIP_SECONDS} s for a clip")
        return conform(_read_mono(file, stop - start, path), file.samplerate, sample_rate, path)


def read_windows(path: Path, sample_rate: int, max_seconds: float) -> Iterator[Window]:
    """A file of any length in equal windows, one in memory at a time."""
    with _open(path) as file:
        rate = file.samplerate
        for start, stop in window_bounds(file.frames, rate, max_seconds):
            wave = _read_mono(file, stop - start, path)
            yield Window(start / rate, (start + len(wave)) / rate, conform(wave, rate, sample_rate, path))


def window_bounds(frames: int, sample_rate: int, max_seconds: float) -> Iterator[tuple[int, int]]:
    """The fewest equal windows, so that the last is no useless stub."""
    count = max(1, math.ceil(frames / int(max_seconds * sample_rate)))
    return itertools.pairwise(frames * index // count for index in range(count + 1))


def conform(wave: Wave, sample_rate: int, wanted_rate: int, name: object) -> Wave:
    """Check a mono wave and resample it."""
    if not 1000 <= sample_rate <= MAX_SAMPLE_RATE:
        raise AacError(f"{name}: a sample rate of {sample_rate} Hz is outside 1,000 to {MAX_SAMPLE_RATE:,}")
    if len(wave) < MIN_SECONDS * sample_rate:
        raise AacError(f"{name}: too short: {len(wave) / sample_rate:.3f} s, where {MIN_SECONDS} s is the least")
    if not np.isfinite(wave).all():
        raise AacError(f"{name}: holds samples that are NaN or infinite")
    return wave if sample_rate == wanted_rate else soxr.resample(wave, sample_rate, wanted_rate)


def write_audio(path: Path, wave: Wave, sample_rate: int) -> None:
    """A `.wav` keeps every bit of the floats; a `.flac` has 16 bits."""
    buffer = io.BytesIO()  # libsndfile would report a full disk as "System error"
    subtype = "FLOAT" if path.suffix == ".wav" else "PCM_16"
    soundfile.write(buffer, wave, sample_rate, subtype, format=path.suffix[1:])
    write_bytes(path, buffer.getvalue())


def is_plain(path: Path, sample_rate: int) -> bool:
    """Whether a file is already lossless, mono and at this rate."""
    with _open(path) as file:
        return file.channels == 1 and file.samplerate == sample_rate and file.format in ("WAV", "FLAC")


def duration(path: Path) -> float:
    with _open(path) as file:
        return file.frames / file.samplerate


def wave_digest(wave: Wave) -> str:
    """What identifies a clip to caches and seeds its sampling, whatever its name."""
    return hashlib.sha256(np.ascontiguousarray(wave)).hexdigest()[:16]


class _Stream(soundfile.SoundFile):
    def seekable(self) -> bool:
        return False  # or soundfile seeks after every block, and each seek costs an MP3 a stretch of sound


@contextmanager
def _open(path: Path) -> Iterator[soundfile.SoundFile]:
    if not path.is_file():
        raise AacError(f"{path}: no such audio file")
    if path.stat().st_size == 0:
        raise AacError(f"{path}: the file is empty")
    try:
        with _Stream(bytes(path)) as file:
            if _header_promises_more(file.extra_info):
                raise AacError(f"{path}: the file is cut off; copy or download it again")
            yield file
    except soundfile.LibsndfileError as error:
        cause = error.error_string.strip(" .")
        raise AacError(f"{path}: damaged, or not WAV, FLAC, Ogg or MP3 audio ({cause})") from error


def _header_promises_more(log: str) -> bool:
    """libsndfile opens a cut-off file without complaint, and mentions the fact only in its log."""
    if sizes := re.search(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", log, re.MULTILINE):
        declared, present = map(int, sizes.groups())
        return present < declared < _UNSET_SIZE
    return "lacks an end-of-stream bit" in log and "Junk after the last page" in log


def _read_mono(file: soundfile.SoundFile, frames: int, path: Path) -> Wave:
    blocks, missing = [np.zeros(0, np.float32)], frames
    while missing > 0 and len(block := file.read(min(missing, _BLOCK_FRAMES), "float32", always_2d=True)):
        blocks.append(block.mean(axis=1))
        missing -= len(block)
    # An MP3 without a length header declares an estimate.
    if missing > (0.01 * file.frames + 4608 if file.format == "MP3" else 0):
        raise AacError(f"{path}: the file is cut off; copy or download it again")
    return np.concatenate(blocks)
