"""Clips as mono float32 at a wanted rate.

Several channels to one: their mean, unless they cancel in it.
"""

import hashlib
import io
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from espnet2_aac.audio.containers import is_flac, is_wav
from espnet2_aac.audio.sources import Encoded, open_source
from espnet2_aac.audio.track import Recording
from espnet2_aac.data.atomic import write_bytes
from espnet2_aac.data.datadir import TO_THE_END, Clip
from espnet2_aac.errors import AacError

type Wave = NDArray[np.float32]

_ZERO = np.float32(0)  # adding it turns −0.0 into 0.0, as a mean does, and digests tell them apart
_CANCELLED = 0.1  # of the power that the mean of unrelated channels has; in stereo, a correlation under −0.9


class Downmix:
    """Mixes blocks of (frames, channels), or takes one `channel` of them, and notes what the mix loses."""

    def __init__(self, name: str, channel: int | None = None) -> None:
        self._name, self._channel = name, channel
        self._powers, self._mixed_power = np.zeros(0), 0.0

    def __call__(self, block: NDArray[np.float32]) -> Wave:
        channels = block.shape[1]
        if self._channel is not None and self._channel >= channels:
            raise AacError(f"{self._name}: has no channel {self._channel}; it has {channels}, counted from 0")
        with np.errstate(all="ignore"):  # samples that are not finite get their own message
            if self._channel is not None or channels == 1:
                return block[:, self._channel or 0] + _ZERO
            # For two channels this is numpy's mean to the bit, and ten times as fast.
            wave: Any = (block[:, 0] + block[:, 1] + _ZERO) / np.float32(2) if channels == 2 else block.mean(axis=1)
            if channels > len(self._powers):
                self._powers = np.pad(self._powers, (0, channels - len(self._powers)))
            self._powers[:channels] += [np.square(column).sum() for column in block.T]
            self._mixed_power += float(np.square(wave).sum())
        return wave

    def better_channel(self) -> int | None:
        """If the channels so far are in opposite phase: the first that is about as loud as any."""
        if not len(self._powers) or not self._mixed_power < _CANCELLED * self._powers.mean() / len(self._powers):
            return None
        return int(np.argmax(self._powers >= self._powers.max() / 2))


def phase_remark(name: str, channel: int) -> str:
    return f"{name}: its channels are in opposite phase and would cancel, so only channel {channel} is used."


MIN_SECONDS = 0.2
MAX_CLIP_SECONDS = 600  # of a clip in a corpus; `audio_windows` has no limit
MAX_OVERSHOOT_SECONDS = 0.5  # as in Kaldi's extract-segments


@dataclass(frozen=True)
class Reading:
    wave: Wave
    sample_rate: int
    is_plain: bool  # the clip's file as it is can stand for the wave
    remarks: tuple[str, ...] = ()  # sentences that the user should see


def read_audio(path: Path, sample_rate: int, span: tuple[float, float] | None = None) -> Wave:
    """A whole clip, or its `span` in seconds."""
    return read_clip(Clip(path.name, path, path.name, span=span), sample_rate).wave


def read_clip(clip: Clip, sample_rate: int | None) -> Reading:
    """At this rate, or else its own. Segments of one recording are read fastest one after the other, in any order."""
    with _open(clip) as recording:
        name, rate = f"{recording.name} (segment {clip.id})" if clip.span else recording.name, recording.rate
        begin, end = clip.span or (0, TO_THE_END)
        start, stop = round(begin * rate), None if end == TO_THE_END else round(end * rate)
        wave = _read_mono(recording, start, stop, downmix := Downmix(name, clip.channel), name)
        remarks = list(recording.remarks)
        if (channel := downmix.better_channel()) is not None:
            wave = _read_mono(recording, start, stop, Downmix(name, channel), name)
            remarks.append(phase_remark(name, channel))
        sample_rate = sample_rate or rate
        is_plain = recording.is_lossless_mono and rate == sample_rate and not clip.span and clip.offset is None
    if clip.span and not len(wave):
        raise AacError(f"{name}: starts at {begin:g} s, after the recording's end")
    if stop is not None and (overshoot := (stop - start - len(wave)) / rate) > MAX_OVERSHOOT_SECONDS:
        remarks.append(f"{name}: ends {overshoot:.1f} s after its recording does, and is shorter by that.")
    check_wave(wave, rate, name)
    return Reading(resample(wave, rate, sample_rate), sample_rate, is_plain, (*remarks,))


def check_wave(wave: Wave, sample_rate: int, name: object) -> None:
    if len(wave) < MIN_SECONDS * sample_rate:
        raise AacError(f"{name}: too short: {len(wave) / sample_rate:.3f} s, where {MIN_SECONDS} s is the least")
    if not np.isfinite(wave).all():
        raise AacError(f"{name}: holds samples that are NaN or infinite")


def resample(wave: Wave, sample_rate: int, wanted_rate: int) -> Wave:
    return wave if sample_rate == wanted_rate else soxr.resample(wave, sample_rate, wanted_rate)


def write_audio(path: Path, wave: Wave, sample_rate: int) -> None:
    """A `.wav` keeps every bit of the floats; a `.flac` has 16 bits."""
    import soundfile

    buffer = io.BytesIO()  # libsndfile would report a full disk as "System error"
    subtype = "FLOAT" if path.suffix == ".wav" else "PCM_16"
    soundfile.write(buffer, wave, sample_rate, subtype, format=path.suffix[1:])
    write_bytes(path, buffer.getvalue())


def duration(audio: Encoded, offset: int | None = None) -> float:
    """Seconds, by decoding it all: no header can be trusted."""
    with open_source(audio, offset) as source, closing(Recording(source)) as recording:
        return sum(map(len, recording.blocks())) / recording.rate


def clip_seconds(clip: Clip) -> float:
    """A segment is taken at its word. Anything else is read, up to the limit for a clip."""
    begin, end = clip.span or (0, TO_THE_END)
    if end != TO_THE_END:
        return end - begin
    with _open(clip) as recording:
        start = round(begin * recording.rate)
        return sum(map(len, recording.blocks(start, start + MAX_CLIP_SECONDS * recording.rate))) / recording.rate


def was_read_otherwise(path: Path) -> bool:
    """Whether libsndfile, which made the earliest dumps, may have stopped early in this file: all but WAV and FLAC."""
    with open_source(path) as source:
        return not (is_wav(source) or is_flac(source))


def wave_digest(wave: Wave) -> str:
    """What identifies a clip to caches and seeds its sampling, whatever its name."""
    return hashlib.sha256(np.ascontiguousarray(wave)).hexdigest()[:16]


def _read_mono(recording: Recording, start: int, stop: int | None, downmix: Downmix, name: str) -> Wave:
    waves, frames = [np.zeros(0, np.float32)], 0
    for block in recording.blocks(start, stop):
        if (frames := frames + len(block)) > MAX_CLIP_SECONDS * recording.rate:
            raise AacError(f"{name}: is over the limit of {MAX_CLIP_SECONDS} s for a clip")
        waves.append(downmix(block))
    return np.concatenate(waves)


class _LastRecording(threading.local):
    """Stays open for its next segment: FFmpeg indexes an MP3 or MP4 at a cost that grows with its length."""

    key: object = None
    recording: Recording

    def __init__(self) -> None:
        self.stack = ExitStack()


_last = _LastRecording()


@contextmanager
def _open(clip: Clip) -> Iterator[Recording]:
    if clip.no_audio:
        raise AacError(f"the audio of {clip.name!r} is needed. {clip.no_audio}")
    if not os.path.isfile(clip.path):
        raise AacError(f"{clip.path}: no such audio file")
    if clip.span is None:
        with open_source(clip.path, clip.offset) as source, closing(Recording(source)) as recording:
            yield recording
        return
    stat = clip.path.stat()
    key = os.getpid(), clip.path, clip.offset, stat.st_ino, stat.st_size, stat.st_mtime_ns
    reusable, _last.key = _last.key == key, None  # after an error it is opened anew
    if not reusable:
        _last.stack.close()
        source = _last.stack.enter_context(open_source(clip.path, clip.offset))
        _last.recording = _last.stack.enter_context(closing(Recording(source)))
    yield _last.recording
    _last.key = key
