"""Reads and writes the clips of a corpus, whole, as mono float32 waveforms."""

import hashlib
import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soxr

from espnet2_aac.audio.downmix import Block, Downmix, Wave
from espnet2_aac.audio.track import Recording, open_recording
from espnet2_aac.data.atomic import write_bytes
from espnet2_aac.data.datadir import TO_THE_END, Clip
from espnet2_aac.errors import AacError

MIN_SECONDS = 0.2
MAX_CLIP_SECONDS = 600  # of a clip in a corpus; `audio_windows` has no limit
MAX_OVERSHOOT_SECONDS = 0.5  # as in Kaldi's extract-segments


@dataclass(frozen=True)
class Reading:
    """A clip's waveform, and what was noticed while it was read."""

    wave: Wave
    sample_rate: int
    is_plain: bool  # the clip's file as it is can stand for the wave
    remarks: tuple[str, ...] = ()  # sentences that the user should see


def read_audio(path: Path, sample_rate: int, span: tuple[float, float] | None = None) -> Wave:
    """Read an audio file, or its `span` in seconds, as mono samples (N,) at `sample_rate`. See `read_clip`."""
    return read_clip(Clip(path.name, path, path.name, span=span), sample_rate).wave


def read_clip(clip: Clip, sample_rate: int | None, track: int | None = None) -> Reading:
    """Read a clip of a data directory as mono samples.

    A segment is cut at the times that a player shows. A whole file gives its sound without any gaps in its timeline.
    Segments of one recording are read fastest one after the other, in any order.

    Args:
        clip: the file, and perhaps a segment or a channel of it.
        sample_rate: the rate to resample to, or None to keep the file's.
        track: which audio track to read, counted from 0. By default the one that a player would choose.

    Raises:
        AacError: if the audio is missing, damaged, too short or too long.
    """
    with _open_clip(clip, track) as recording:
        name, rate = f"{recording.name} (segment {clip.id})" if clip.span else recording.name, recording.rate
        begin, end = clip.span or (0, TO_THE_END)
        start, stop = round(begin * rate), None if end == TO_THE_END else round(end * rate)

        def read(mix: Callable[[Block], Wave]) -> Wave:
            """Decode the clip and mix each of its blocks with `mix`."""
            waves, frames = [np.zeros(0, np.float32)], 0
            for block in recording.blocks(start, stop):
                if clip.span or not block.is_gap:
                    waves.append(mix(block))
                    frames += len(block.samples)
                if frames > MAX_CLIP_SECONDS * rate:
                    raise AacError(f"{name}: is over the limit of {MAX_CLIP_SECONDS} s for a clip")
            return np.concatenate(waves)

        downmix = Downmix(name, clip.channel)
        wave = read(downmix.measure)
        if downmix.finish():
            wave = read(downmix)
        remarks, sample_rate = recording.remarks + downmix.remarks, sample_rate or rate
        is_plain = recording.is_lossless_mono and rate == sample_rate and not clip.span and clip.offset is None
    if clip.span and not len(wave):
        raise AacError(f"{name}: starts at {begin:g} s, after the recording's end")
    if stop is not None and (overshoot := (stop - start - len(wave)) / rate) > MAX_OVERSHOOT_SECONDS:
        remarks.append(f"{name}: ends {overshoot:.1f} s after its recording does, and is shorter by that.")
    check_wave(wave, rate, name)
    return Reading(resample(wave, rate, sample_rate), sample_rate, is_plain, (*remarks,))


def check_wave(wave: Wave, sample_rate: int, name: object) -> None:
    """Refuse a waveform that is too short to caption, or that holds NaN or infinity."""
    if len(wave) < MIN_SECONDS * sample_rate:
        raise AacError(f"{name}: too short: {len(wave) / sample_rate:.3f} s, where {MIN_SECONDS} s is the least")
    if not np.isfinite(wave).all():
        raise AacError(f"{name}: holds samples that are NaN or infinite")


def resample(wave: Wave, sample_rate: int, wanted_rate: int) -> Wave:
    """Convert a waveform from `sample_rate` to `wanted_rate`, or return it as it is if the two are equal."""
    return wave if sample_rate == wanted_rate else soxr.resample(wave, sample_rate, wanted_rate)


def write_audio(path: Path, wave: Wave, sample_rate: int) -> None:
    """Write mono samples atomically. A `.wav` keeps every bit of the floats, and a `.flac` has 16 bits."""
    import soundfile

    buffer = io.BytesIO()  # libsndfile would report a full disk as "System error"
    subtype = "FLOAT" if path.suffix == ".wav" else "PCM_16"
    soundfile.write(buffer, wave, sample_rate, subtype, format=path.suffix[1:])
    write_bytes(path, buffer.getvalue())


def clip_seconds(clip: Clip) -> float:
    """Return a clip's length in seconds: a segment's as it is stated, or else by decoding up to `MAX_CLIP_SECONDS`."""
    begin, end = clip.span or (0, TO_THE_END)
    if end != TO_THE_END:
        return end - begin
    with _open_clip(clip) as recording:
        start = round(begin * recording.rate)
        blocks = recording.blocks(start, start + MAX_CLIP_SECONDS * recording.rate)
        return sum(len(block.samples) for block in blocks) / recording.rate


def wave_digest(wave: Wave) -> str:
    """Return a digest of the samples, which identifies a clip to caches and seeds its sampling."""
    return hashlib.sha256(np.ascontiguousarray(wave)).hexdigest()[:16]


class _LastRecording(threading.local):
    """Keeps a thread's last recording open for its next segment, since FFmpeg is slow to index a long MP3 or MP4."""

    key: object = None
    recording: Recording

    def __init__(self) -> None:
        self.stack = ExitStack()


_last = _LastRecording()


@contextmanager
def _open_clip(clip: Clip, track: int | None = None) -> Iterator[Recording]:
    """Open the recording that holds a clip, or reuse it if the last segment was of the same one."""
    if clip.no_audio:
        raise AacError(f"the audio of {clip.name!r} is needed. {clip.no_audio}")
    if not os.path.isfile(clip.path):
        raise AacError(f"{clip.path}: no such audio file")
    if clip.span is None:
        with open_recording(clip.path, clip.offset, track) as recording:
            yield recording
        return
    stat = clip.path.stat()
    key = os.getpid(), clip.path, clip.offset, track, stat.st_ino, stat.st_size, stat.st_mtime_ns
    reusable, _last.key = _last.key == key, None  # after an error it is opened anew
    if not reusable:
        _last.stack.close()
        _last.recording = _last.stack.enter_context(open_recording(clip.path, clip.offset, track))
    yield _last.recording
    _last.key = key
