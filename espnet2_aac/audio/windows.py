"""Cuts audio of any length, from a file or an array, into windows that a model can take, one in memory at a time."""

import itertools
import logging
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from espnet2_aac.audio.clips import MIN_SECONDS, check_wave, read_clip, resample
from espnet2_aac.audio.downmix import Block, Downmix, Wave, is_16_bit_peak
from espnet2_aac.audio.track import Recording, check_rate, open_recording
from espnet2_aac.data.datadir import Clip
from espnet2_aac.errors import AacError, listing

logger = logging.getLogger(__name__)

_MAX_CHANNELS = 64
_BLOCK_FRAMES = 1 << 16
_STEP = 2**-15  # between two values of 16 bits
_COARSE_STEPS = (8 * _STEP, 256 * _STEP)  # of µ-law and A-law around 0, and of 8 bits
_SILENCE_FRAME = 1024
_SHAPED_DITHER_HZ = 12_000  # noise shaping moves dither above this frequency, where it reaches dozens of steps


@dataclass(frozen=True, eq=False)
class Window:
    """A stretch of a recording that gets one caption. Its times are in seconds, as a player shows them."""

    start: float
    end: float
    wave: Wave  # mono, at the recording's sample rate
    sample_rate: int
    name: str  # of the recording, for messages
    total_seconds: float  # of the recording
    remarks: tuple[str, ...] = ()  # what the user should know about the recording, such as damage

    @property
    def seconds(self) -> float:
        """The window's length in seconds."""
        return self.end - self.start

    @property
    def is_whole(self) -> bool:
        """Whether the window covers its whole recording."""
        return self.seconds == self.total_seconds

    @property
    def is_silent(self) -> bool:
        """Whether the window is digital silence, with or without dither. A quiet room is not.

        Silence has no moment at which its level below 12 kHz reaches one step of 16 bits, which is −90 dBFS.
        """
        wave, spread = self.wave, np.ptp(self.wave)
        if any(spread <= 2 * step and not (wave % (step / 2)).any() for step in _COARSE_STEPS):
            return True  # only the last bit changes; the mean of two channels has half steps
        if spread > 256 * _STEP:
            return False
        frames = np.pad(wave - wave.mean(), (0, -len(wave) % _SILENCE_FRAME)).reshape(-1, _SILENCE_FRAME)
        audible = np.fft.rfftfreq(_SILENCE_FRAME, 1 / self.sample_rate) < _SHAPED_DITHER_HZ
        powers = 2 * np.square(np.abs(np.fft.rfft(frames, norm="forward")[:, audible])).sum(axis=1)
        return bool(powers.max() < _STEP**2)

    def at(self, sample_rate: int) -> Wave:
        """Return the window's samples, resampled to `sample_rate`."""
        return resample(self.wave, self.sample_rate, sample_rate)


def audio_windows(
    audio: Any,
    max_seconds: float,
    sample_rate: int | None = None,
    *,
    track: int | None = None,
    max_total: float = math.inf,
) -> Iterator[Window]:
    """Cut audio into the fewest equal windows of at most `max_seconds`, so that the last is no useless stub.

    Where a file's timeline has a gap, the sound on each side is cut by itself, and the gap gets no window.

    Args:
        audio: a path, `-` for standard input, a file's bytes, a binary file object, or a data directory's `Clip`.
            Or an array or tensor of samples as (N,), (channels, N) or (N, channels). Or Hugging Face's dict of
            either. A `Window` is passed on as it is. The times of a segment count from its start.
        max_seconds: the longest that a window may be, which `check_window` has accepted.
        sample_rate: the rate of an array's samples. A file has its own.
        track: which audio track of a file to read, counted from 0. By default the one that a player would choose.
        max_total: a file that is longer than this, in seconds, is refused without reading on.

    Raises:
        AacError: if the audio is missing, damaged or too short, or if the scale of its samples is not certain.
    """
    if isinstance(audio, Mapping) or hasattr(audio, "get_all_samples"):
        audio, sample_rate = _from_hugging_face(audio)
    if isinstance(audio, Window):
        yield audio
    elif isinstance(audio, Clip) and audio.span:
        reading = read_clip(audio, None, track)
        name = f"{audio.path} (segment {audio.id})"
        yield from _cut(_Samples(reading.wave[None], reading.sample_rate, name, reading.remarks), max_seconds)
    elif isinstance(audio, Clip | str | os.PathLike | bytes | bytearray | memoryview) or hasattr(audio, "read"):
        file, offset = (audio.path, audio.offset) if isinstance(audio, Clip) else (audio, None)
        with open_recording(file, offset, track) as recording:
            yield from _cut(recording, max_seconds, max_total)
    elif track:
        raise AacError(f"samples have no audio track {track!r}; only a file can have several")
    else:
        yield from _cut(_Samples(_as_array(audio), _as_rate(sample_rate)), max_seconds)


def check_window(max_seconds: float) -> None:
    """Refuse a window length that is too short to caption."""
    # Of equal windows, each may have just over half of the length.
    if not (isinstance(max_seconds, numbers.Real) and 2 * MIN_SECONDS <= max_seconds < math.inf):
        raise AacError(f"a window must be at least {2 * MIN_SECONDS} s long, not {max_seconds!r}")


@dataclass(frozen=True)
class _Samples:
    """Audio that is in memory, and is read like a `Recording`."""

    channels: np.ndarray  # (channels, N)
    rate: int
    name: str = "the audio"
    remarks: tuple[str, ...] = ()

    def blocks(self) -> Iterator[Block]:
        """Yield the samples in blocks, as floats."""
        full_scale = np.float32(_integer_full_scale(self.channels) if self.channels.dtype.kind == "i" else 1)
        for start in range(0, self.channels.shape[1], _BLOCK_FRAMES):
            samples = self.channels[:, start : start + _BLOCK_FRAMES].T.astype(np.float32, order="C")
            yield Block(samples / full_scale, ("",) * len(self.channels))


def _cut(audio: Recording | _Samples, max_seconds: float, max_total: float = math.inf) -> Iterator[Window]:
    """Mix audio down to mono, and cut it into windows of at most `max_seconds`.

    Only a first reading tells the length and the right mix. Short audio is kept from it, and any other is read again.
    """
    name, rate = audio.name, audio.rate
    downmix, kept, frames = Downmix(name), [], 0
    stretches: dict[int, int] = {}  # the start of each stretch without a gap, by its end
    for block in audio.blocks():
        start, frames = frames, frames + len(block.samples)
        if frames > (max_total + 1) * rate:  # codecs pad
            raise AacError(f"{name}: is over the limit of {max_total / 60:g} minutes")
        wave = downmix.measure(block)
        if frames <= max_seconds * rate:
            kept.append(wave)
        if not block.is_gap:
            stretches[frames] = stretches.pop(start, start)
    waves = map(downmix, audio.blocks()) if downmix.finish() or frames > max_seconds * rate else iter(kept)
    remarks = (*audio.remarks, *downmix.remarks)
    for remark in remarks:
        logger.warning("%s", remark)
    spans = _equal_spans(stretches or {0: 0}, int(max_seconds * rate), math.ceil(MIN_SECONDS * rate))
    for start, stop, wave in _excerpts(waves, [(start, min(stop, frames)) for start, stop in spans], name):
        check_wave(wave, rate, name)
        yield Window(start / rate, stop / rate, wave, rate, name, frames / rate, remarks)


def _equal_spans(starts_by_end: dict[int, int], longest: int, shortest: int) -> Iterator[tuple[int, int]]:
    """Divide each stretch of frames into the fewest equal spans. One that is too short takes in some of its gap."""
    for stop, start in starts_by_end.items():
        start = max(0, min(start, stop - shortest))
        length = max(stop - start, shortest)
        count = math.ceil(length / longest)
        yield from itertools.pairwise(start + length * index // count for index in range(count + 1))


def _excerpts(waves: Iterator[Wave], spans: Iterable[tuple[int, int]], name: str) -> Iterator[tuple[int, int, Wave]]:
    """Yield the start, the stop and the samples of each span, from a waveform that arrives in pieces."""
    piece, position = np.zeros(0, np.float32), 0  # `position` is where `piece` begins
    for start, stop in spans:
        parts = [piece[max(0, start - position) : stop - position]]
        while position + len(piece) < stop:
            if (following := next(waves, None)) is None:
                raise AacError(f"{name}: the file changed while it was read")
            piece, position = following, position + len(piece)
            if position + len(piece) > start:
                parts.append(piece[max(0, start - position) : stop - position])
        yield start, stop, np.concatenate(parts)


def _integer_full_scale(samples: np.ndarray) -> int:
    """Return the value that stands for full scale in integer samples, or refuse them if that is not certain.

    Wide types often hold 16-bit values, as a Python list does. Readers put 16 or 24 bits at the top of an int32.
    """
    peak, type_scale = max(int(samples.max(initial=0)), -int(samples.min(initial=0))), 2 ** (8 * samples.itemsize - 1)
    if samples.itemsize <= 2 or not peak or peak > type_scale / 256:
        return type_scale
    is_shifted_up = not (samples % (type_scale >> 23)).any()
    if is_shifted_up != is_16_bit_peak(peak) and peak > 2**8:
        return type_scale if is_shifted_up else 2**15
    raise AacError(
        f"the audio: its {samples.dtype} samples reach {peak}, which does not tell their full scale. Pass 16-bit "
        "values as int16, and divide any others by their full scale, such as 2**23 for 24 bits"
    )


def _from_hugging_face(audio: Any) -> tuple[Any, Any]:
    """Return the samples and their rate, or the file and None, from a row's audio in Hugging Face's `datasets`."""
    if not isinstance(audio, Mapping):  # since version 4, torchcodec's decoder
        samples = audio.get_all_samples()
        return samples.data, samples.sample_rate
    samples = audio.get("array", audio.get("raw"))
    if samples is not None and "sampling_rate" in audio:
        return samples, audio["sampling_rate"]
    if samples is None and (file := audio.get("bytes") or audio.get("path")):
        return file, None
    raise AacError(
        f"an audio dict has array and sampling_rate, or bytes or path. This one has {listing(list(map(str, audio)))}"
    )


def _as_array(audio: Any) -> np.ndarray:
    """Return an array, tensor or list of samples as an array (channels, N)."""
    if hasattr(audio, "is_floating_point"):  # a tensor, perhaps on a GPU or of a type that numpy lacks
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
    if not hasattr(audio, "__array__") and not isinstance(audio, list | tuple):
        raise AacError(f"audio is a path, bytes, a file object, an array or a tensor, not {type(audio).__name__}")
    try:
        samples = np.asarray(audio)
    except (ValueError, TypeError, RuntimeError) as error:
        raise AacError(f"expected the samples of one clip, but this {type(audio).__name__} is no array") from error
    is_one_clip = samples.ndim == 1 or (samples.ndim == 2 and 0 < min(samples.shape) <= _MAX_CHANNELS)
    if not is_one_clip or samples.dtype.kind not in "fi":
        raise AacError(f"expected float or signed samples (N,) or (channels, N), not {samples.dtype} {samples.shape}")
    return np.atleast_2d(samples.T if samples.shape[0] > samples.shape[-1] else samples)


def _as_rate(sample_rate: Any) -> int:
    """Return the sample rate that a caller gave as an int, or refuse it."""
    if sample_rate is None:
        raise AacError("samples need their rate: captioner(samples, sample_rate)")
    rate = sample_rate.item() if getattr(sample_rate, "ndim", None) == 0 else sample_rate
    if not isinstance(rate, numbers.Real) or not float(rate).is_integer():
        raise AacError(f"sample_rate must be a whole number of Hz, not {sample_rate!r}")
    check_rate(int(float(rate)), "the audio")
    return int(float(rate))
