"""Audio of any length and in any form as equal windows, one in memory at a time."""

import itertools
import logging
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from espnet2_aac.audio.clips import MIN_SECONDS, Downmix, Wave, check_wave, phase_remark, read_clip, resample
from espnet2_aac.audio.sources import Encoded, open_source
from espnet2_aac.audio.track import Recording, check_rate
from espnet2_aac.data.datadir import Clip
from espnet2_aac.errors import AacError, listing

logger = logging.getLogger(__name__)

_MAX_CHANNELS = 64
_MAX_FLOAT_PEAK = 4  # filters and decoders overshoot 1 a little
_BLOCK_FRAMES = 1 << 16
_ONE_STEP_OF_16_BITS = 2**-15


@dataclass(frozen=True)
class Window:
    start: float  # seconds
    end: float
    wave: Wave  # mono, at the audio's own rate
    sample_rate: int
    name: str  # of the audio, for messages
    total_seconds: float  # of the audio

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.end == self.total_seconds

    @property
    def is_silent(self) -> bool:
        """Digital silence. A lossy codec gives it back as nearly, but not quite, constant."""
        return bool(np.ptp(self.wave) < _ONE_STEP_OF_16_BITS)

    def at(self, sample_rate: int) -> Wave:
        return resample(self.wave, self.sample_rate, sample_rate)


def audio_windows(
    audio: Any,
    max_seconds: float,
    sample_rate: int | None = None,
    *,
    offset: int | None = None,
    max_total: float = math.inf,
) -> Iterator[Window]:
    """The fewest equal windows of at most `max_seconds`, so that the last is no useless stub.

    Args:
        audio: a path, `-` for standard input, a file's bytes or a binary file object. Or an array or tensor of
            samples as (N,), (channels, N) or (N, channels): floats in [−1, 1], or integers at their type's scale.
            Or Hugging Face's dict of either. Or a window that has been cut already.
        sample_rate: of such samples. A file has its own.
        offset: of the audio in a Kaldi ark.
        max_total: the seconds of a file past which it is refused, without reading on.
    """
    check_window(max_seconds)
    if isinstance(audio, Window):
        return iter([audio])
    if isinstance(audio, Mapping) or hasattr(audio, "get_all_samples"):
        audio, sample_rate = _from_hugging_face(audio)
    if isinstance(audio, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(audio, "read"):
        return _file_windows(audio, max_seconds, offset, max_total)
    return _array_windows(_as_array(audio), _as_rate(sample_rate), max_seconds)


def clip_windows(clip: Clip, max_seconds: float) -> Iterator[Window]:
    """Of a data directory's clip. A segment's times count from its own start."""
    if clip.span is None:
        return audio_windows(clip.path, max_seconds, offset=clip.offset)
    check_window(max_seconds)
    reading = read_clip(clip, None)
    for remark in reading.remarks:
        logger.warning("%s", remark)
    name = f"{clip.path} (segment {clip.id})"
    return _equal_windows(iter([reading.wave]), len(reading.wave), reading.sample_rate, max_seconds, name)


def check_window(max_seconds: float) -> None:
    if not 2 * MIN_SECONDS <= max_seconds < math.inf:  # of equal windows, each may have just over half of it
        raise AacError(f"a window must be at least {2 * MIN_SECONDS} s long, not {max_seconds}")


def _file_windows(audio: Encoded, max_seconds: float, offset: int | None, max_total: float) -> Iterator[Window]:
    with open_source(audio, offset) as source, closing(Recording(source)) as recording:
        name, rate = source.name, recording.rate
        # Only decoding tells the length. Audio of one window is kept from that pass; any other is decoded again.
        downmix, kept, frames = Downmix(name), [], 0
        for wave in map(downmix, recording.blocks()):
            if (frames := frames + len(wave)) <= max_seconds * rate:
                kept.append(wave)
            if frames > (max_total + 1) * rate:  # codecs pad
                raise AacError(f"{name}: is over the limit of {max_total / 60:g} minutes")
        for remark in recording.remarks:
            logger.warning("%s", remark)
        waves: Iterable[Wave] = kept
        if (channel := _channel_to_use(downmix, name)) is not None or frames > max_seconds * rate:
            kept.clear()
            waves = map(Downmix(name, channel), recording.blocks())
        yield from _equal_windows(iter(waves), frames, rate, max_seconds, name)


def _array_windows(channels: np.ndarray, rate: int, max_seconds: float) -> Iterator[Window]:
    name, frames = "the audio", channels.shape[1]
    full_scale = -np.iinfo(channels.dtype).min if channels.dtype.kind == "i" else 1
    _warn_of_misuse(channels, full_scale)

    def waves(downmix: Downmix) -> Iterator[Wave]:
        for start in range(0, frames, _BLOCK_FRAMES):
            block = channels[:, start : start + _BLOCK_FRAMES].T.astype(np.float32, order="C")
            yield downmix(block / np.float32(full_scale))

    for _ in waves(downmix := Downmix(name)):
        pass
    yield from _equal_windows(waves(Downmix(name, _channel_to_use(downmix, name))), frames, rate, max_seconds, name)


def _channel_to_use(downmix: Downmix, name: str) -> int | None:
    if (channel := downmix.better_channel()) is not None:
        logger.warning("%s", phase_remark(name, channel))
    return channel


def _equal_windows(waves: Iterator[Wave], frames: int, rate: int, max_seconds: float, name: str) -> Iterator[Window]:
    count, rest = max(1, math.ceil(frames / int(max_seconds * rate))), np.zeros(0, np.float32)
    for start, stop in itertools.pairwise(frames * index // count for index in range(count + 1)):
        wave, filled = np.empty(stop - start, np.float32), 0
        while filled < len(wave):
            if (piece := rest if len(rest) else next(waves, None)) is None:
                raise AacError(f"{name}: the file changed while it was read")
            taken = min(len(piece), len(wave) - filled)
            wave[filled : filled + taken], rest = piece[:taken], piece[taken:]
            filled += taken
        check_wave(wave, rate, name)
        yield Window(start / rate, stop / rate, wave, rate, name, frames / rate)


def _from_hugging_face(audio: Any) -> tuple[Any, Any]:
    """A row's audio in `datasets`: decoded, not decoded, or since version 4 torchcodec's decoder."""
    if not isinstance(audio, Mapping):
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
    """As (channels, N)."""
    if hasattr(audio, "is_floating_point"):  # a tensor, perhaps on a GPU or of a type that numpy lacks
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
    if not hasattr(audio, "__array__") and not isinstance(audio, list | tuple):
        raise AacError(f"audio is a path, bytes, a file object, an array or a tensor, not {type(audio).__name__}")
    try:
        samples = np.asarray(audio)
    except (ValueError, TypeError, RuntimeError) as error:
        raise AacError(f"expected the samples of one clip, but this {type(audio).__name__} is no array") from error
    if (
        samples.ndim not in (1, 2)
        or samples.dtype.kind not in "fi"
        or (samples.ndim == 2 and not 0 < min(samples.shape) <= _MAX_CHANNELS)
    ):
        raise AacError(
            f"expected float or signed samples as (N,) or (channels, N), not {samples.dtype} {samples.shape}"
        )
    return np.atleast_2d(samples.T if samples.shape[0] > samples.shape[-1] else samples)


def _as_rate(sample_rate: Any) -> int:
    if sample_rate is None:
        raise AacError("samples need their rate: captioner(samples, sample_rate)")
    rate = sample_rate.item() if getattr(sample_rate, "ndim", None) == 0 else sample_rate
    if not isinstance(rate, numbers.Real) or not float(rate).is_integer():
        raise AacError(f"sample_rate must be a whole number of Hz, not {sample_rate!r}")
    check_rate(int(float(rate)), "the audio")
    return int(float(rate))


def _warn_of_misuse(channels: np.ndarray, full_scale: int) -> None:
    peak = max(float(channels.max(initial=0)), -float(channels.min(initial=0)))
    if channels.dtype.kind == "f" and _MAX_FLOAT_PEAK < peak < math.inf:
        logger.warning(
            "The samples reach %g, but floats have a full scale of 1. If they are 16-bit values, divide them by 32768",
            peak,
        )
    elif channels.dtype.kind == "i" and channels.itemsize > 2 and 0 < peak <= full_scale / 256:
        logger.warning(
            "The samples reach only %d, but %s has a full scale of 2**%d, so they are nearly silence. "
            "If they are 16-bit values, pass them as int16, or divide them by 32768",
            *(peak, channels.dtype, 8 * channels.itemsize - 1),
        )
    if len(channels) > 2:
        logger.warning(
            "The array's %d rows are mixed as the channels of one clip. If they are clips, give them to `batch`",
            len(channels),
        )
