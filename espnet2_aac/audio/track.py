"""Decodes one audio track of a file with FFmpeg, to its end and at the times at which a player plays it.

A position counts frames (one sample of every channel) from the start of playback. Where the container's timestamps
leave a gap, as when the sound of a video begins late, zeros stand for the gap.
"""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from espnet2_aac.audio.containers import Encoded, Source, is_wav, open_source, read_header, split_joined
from espnet2_aac.audio.downmix import Block
from espnet2_aac.data.audio_files import FORMAT_NAMES, FORMATS
from espnet2_aac.errors import AacError

MAX_SAMPLE_RATE = 768_000

_OPTIONS = {"format_whitelist": ",".join(FORMATS), "protocol_whitelist": "none"}
# Looking for DTS inside a WAV takes 40 times as long as reading it, so only one small packet is searched.
_WAV_OPTIONS = {"max_probe_packets": "1", "max_size": "16384"}
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")

# Groups of FFmpeg's demuxers.
_EXACT_LENGTH = ("flac", "aiff", "au", "nistsphere", "wv", "tta")  # their headers count the samples
_BROADCASTS = ("mpegts", "mpeg")  # their clock begins anywhere, and may be reset
_START_AT_ZERO = ("mov", "matroska")  # playback begins at 0 even if no track does, as an edit list can say
_TIMESTAMPED = (*_BROADCASTS, *_START_AT_ZERO, "ogg", "flv", "asf", "avi", "mxf", "nut", "wtv")
_BARE_FRAMES = (*_BROADCASTS, "mp3", "aac", "loas", "ac3", "eac3", "dts")  # tags and junk may stand between frames

_RUN_UP_SECONDS = 1.0  # a lossy decoder needs earlier frames to give the right samples
_JITTER_SECONDS = 0.2  # a codec's priming and rounded timestamps stay below this, so it is no offset
_DROPOUT_SECONDS = 1.0  # a shorter gap is part of the sound around it
_CLOCK_JUMP_SECONDS = 3600  # a longer gap is a new clock, unless the file declares that it lasts so long


class Recording:
    """Decodes a file that may be several files joined, at the sample rate that it begins with. Close it after use.

    Args:
        source: the file's bytes.
        track: which audio track to read, counted from 0. By default the one that is flagged default, else the first.

    Raises:
        AacError: if the file is no audio, is cut off, or lacks that track.
    """

    def __init__(self, source: Source, track: int | None = None) -> None:
        self.name, self._parts, self._track_number = source.name, split_joined(source), track
        self._track, self._open_part = _Track(self._parts[0], track), 0
        self._lengths: dict[int, int] = {}  # of the parts that have been read to their ends
        self.rate = self._track.rate
        self.is_lossless_mono = self._track.channels == len(self._parts) == 1 and self._track.format in ("wav", "flac")
        self.remarks: list[str] = []  # about the last reading

    def close(self) -> None:
        """Release FFmpeg's reader. The source stays open."""
        self._track.close()

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Block]:
        """Decode the samples from the position `start` to `stop`, or as many as there are, and yield them in blocks."""
        self.remarks, before = [], 0
        for number, part in enumerate(self._parts):
            if number not in self._lengths or start < before + self._lengths[number]:
                if number != self._open_part:
                    self._track.close()
                    self._track = _Track(part, self._track_number, self.rate, follows_another=number > 0)
                    self._open_part = number
                length = yield from self._track.blocks(max(0, start - before), None if stop is None else stop - before)
                self.remarks = list(dict.fromkeys(self.remarks + self._track.remarks))
                if length is None:
                    return
                self._lengths[number] = length
            before += self._lengths[number]


@contextmanager
def open_recording(audio: Encoded, offset: int | None = None, track: int | None = None) -> Iterator[Recording]:
    """Open an audio file for decoding. The arguments are those of `open_source` and `Recording`."""
    with open_source(audio, offset) as source, closing(Recording(source, track)) as recording:
        yield recording


def check_rate(rate: int, name: object) -> None:
    """Refuse a sample rate that no real audio has."""
    if not 1000 <= rate <= MAX_SAMPLE_RATE:
        raise AacError(f"{name}: a sample rate of {rate} Hz is outside 1,000 to {MAX_SAMPLE_RATE:,}")


class _Track:
    """Decodes one audio track of a single file, at `rate` or else at the rate that it begins with."""

    def __init__(self, source: Source, number: int | None, rate: int = 0, follows_another: bool = False) -> None:
        self.name, self._source, self._header = source.name, source, read_header(source)
        self._number, self.rate, self._follows_another = number, rate, follows_another
        self.remarks: list[str] = []  # about the last reading
        if self._header.cut_off:
            raise self._cut_off_error()
        self._container: Any = None
        self._open()

    def close(self) -> None:
        """Release FFmpeg's reader, if one was opened."""
        if self._container is not None:
            self._container.close()

    def blocks(self, start: int, stop: int | None) -> Generator[Block, None, int | None]:
        """Decode the samples from the position `start` to `stop`, and yield them in blocks.

        The generator returns the track's length if that ends before `stop`.
        """
        self.remarks = []
        with self._translating_errors():
            position, frames = self._frames_from(start)
            for block in self._resampled(self._on_timeline(frames, position / self.rate)):
                first, position = position, position + len(block.samples)
                if position > start:
                    wanted = slice(max(0, start - first), None if stop is None else stop - first)
                    yield Block(block.samples[wanted], block.speakers, block.is_gap)
                if stop is not None and position >= stop:
                    return None
        if self._ends_early(position):
            raise self._cut_off_error()
        return position

    def _ends_early(self, length: int) -> bool:
        """Tell whether a track that ended after `length` frames is shorter than its header declares."""
        seconds = (self._stream.duration or 0) * self._stream.time_base
        is_short = round(seconds * self.rate) - length > (self._first_rate != self.rate)  # resampling rounds
        if self.format == "mp3":  # without a header, FFmpeg guesses a duration that just fills the file
            return is_short and 0.99 * seconds * (self._stream.codec_context.bit_rate or 0) / 8 > self._source.size
        return is_short and self.format in _EXACT_LENGTH

    def _open(self) -> None:
        """Open the file from its start, choose the track, and decode its first frame to learn its rate and time."""
        import av

        self.close()
        options = dict(_OPTIONS)
        if wav := is_wav(self._source):
            options |= _WAV_OPTIONS | {"ignore_length": str(int(self._header.understated))}
        with self._translating_errors():
            reader: Any = self._source.part(0, self._source.size)
            self._container = av.open(reader, "r", "wav" if wav else None, container_options=options)
            self.format = self._container.format.name.split(",")[0]
            self._stream = self._choose_stream()
            codec = self._stream.codec_context
            # Writers of G.726 disagree on the order of its bits, and the wrong one decodes to noise.
            if codec is None or "g726" in codec.name:
                raise AacError(f"{self.name}: its audio has a codec that cannot be read; convert it to FLAC")
            codec.thread_count = 1
            if self.format == "flac":
                codec.options = {"err_detect": "crccheck+explode"}
            self._decoder: Any = codec
            if self._source.at(0, 4) == b"RIFX" and codec.name.endswith("le"):
                # FFmpeg reads the header of a big-endian WAV, but takes its samples for little-endian.
                self._decoder = av.CodecContext.create(codec.name.removesuffix("le") + "be", "r")
                self._decoder.sample_rate, self._decoder.layout = codec.sample_rate, codec.layout
            packets = self._container.demux(self._stream)
            is_ogg_vorbis = (self.format, codec.name) == ("ogg", "vorbis")
            frames = self._decode(_with_first_page_in_place(packets) if is_ogg_vorbis else packets)
            if (first := next(frames, None)) is None:
                raise AacError(f"{self.name}: too short: it holds no samples")
        if first.format.name.startswith("s64"):
            raise AacError(f"{self.name}: samples of 64-bit integers cannot be read; convert it to FLAC")
        self._first_rate, self.rate = first.sample_rate, self.rate or first.sample_rate
        self.channels: int = first.layout.nb_channels
        check_rate(self.rate, self.name)
        self._origin = self._playback_start(float((first.pts or 0) * self._stream.time_base))
        self._unread: Iterator[Any] | None = itertools.chain([first], frames)

    def _choose_stream(self) -> Any:
        """Return the audio track that was asked for, or else the one that a player would choose."""
        streams = self._container.streams.audio
        if not streams:
            raise AacError(f"{self.name}: has no audio track")
        if self._number is None:
            return next((stream for stream in streams if stream.disposition & stream.disposition.default), streams[0])
        if self._number not in range(len(streams)):
            raise AacError(f"{self.name}: has no audio track {self._number!r}; it has {len(streams)}, counted from 0")
        return streams[int(self._number)]

    def _playback_start(self, first_frame: float) -> float:
        """Return the timestamp, in seconds, that a player shows as 0:00, given that of the track's first frame."""
        start = first_frame
        if self.format in _TIMESTAMPED and len(self._container.streams) > 1:
            start = (self._container.start_time or 0) / 1e6
        if self.format in _START_AT_ZERO and start < _CLOCK_JUMP_SECONDS and not self._follows_another:
            start = 0
        return start if self._is_gap(first_frame - start) else first_frame

    def _is_gap(self, seconds: float) -> bool:
        """Tell whether a step forward in the timestamps is time without audio, and not jitter or a new clock."""
        declared = 0 if self.format in _BROADCASTS else (self._container.duration or 0) / 1e6
        return _JITTER_SECONDS < seconds < min(max(declared, _CLOCK_JUMP_SECONDS), 24 * _CLOCK_JUMP_SECONDS)

    def _frames_from(self, start: int) -> tuple[int, Iterator[Any]]:
        """Begin to decode at or before the position `start`, by seeking or from the top of the file.

        Returns:
            The position that was reached, and FFmpeg's frames from there on.
        """
        target = start / self.rate - _RUN_UP_SECONDS
        if target > 0 and self._has_one_clock and (found := self._seek(target, start)):
            return found
        if self._unread is None:
            self._open()
        frames, self._unread = self._unread, None
        return 0, frames or iter(())

    @cached_property
    def _has_one_clock(self) -> bool:
        """Whether the timestamps run on without a reset, so that seeking by time works. Joined broadcasts' do not."""
        if self.format not in _BROADCASTS:
            return True
        self._open()
        self._unread = None
        packets = self._container.demux(self._stream)
        times = (float(packet.pts * packet.time_base) for packet in packets if packet.pts is not None)
        steps = (after - before for before, after in itertools.pairwise(times))
        return all(-_JITTER_SECONDS < step < _CLOCK_JUMP_SECONDS for step in steps)

    def _seek(self, seconds: float, start: int) -> tuple[int, Iterator[Any]] | None:
        """Seek to `seconds`, and return the position reached and the frames from there, or None if seeking fails.

        It has also failed if no frame there lies before the position `start`.
        """
        import av

        self._unread, time_base = None, self._stream.time_base
        try:
            self._container.seek(int((self._origin + seconds) / time_base), stream=self._stream)
        except av.FFmpegError:
            return None
        self._decoder.flush_buffers()
        frames, found = self._decode(self._container.demux(self._stream)), None
        for frame in frames:  # the first timestamps after a seek may be guesses, so take the last that will do
            if frame.pts is None or frame.sample_rate != self.rate:
                return None
            position = round((float(frame.pts * time_base) - self._origin) * self.rate)
            if position > start:
                return found and (found[0], itertools.chain([found[1], frame], frames))
            found = position, frame
        return found and (found[0], iter([found[1]]))

    def _decode(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Decode packets into FFmpeg's frames of audio. Damage raises, except in formats whose frames stand alone."""
        import av

        damaged = decoded = False
        expected, remark = math.inf, f"{self.name}: some frames are damaged, and were passed over."
        for packet in packets:
            try:
                frames = self._decoder.decode(packet)
            except av.FFmpegError:
                if self.format == "wav" and packet.size == 1:  # SoX counts the byte that pads GSM to an even size
                    continue
                if self.format not in _BARE_FRAMES:
                    raise
                damaged |= decoded and not bytes(packet).startswith(_TAGS)
                continue
            if frames and damaged and remark not in self.remarks:  # so junk around all the sound does not count
                self.remarks.append(remark)
            if frames and self.format == "flac" and frames[0].pts is not None:  # its parser drops damaged frames
                if frames[0].pts > expected:
                    seconds = expected / frames[0].sample_rate
                    raise AacError(f"{self.name}: damaged: frames are missing at {seconds:.1f} s")
                expected = frames[-1].pts + frames[-1].samples
            decoded |= bool(frames)
            yield from frames

    def _on_timeline(self, frames: Iterator[Any], elapsed: float) -> Iterator[tuple[int, Block]]:
        """Yield each frame as a block with its sample rate, and zeros wherever the timestamps leave a gap.

        `elapsed` is the time of playback, in seconds, at which the first block begins.
        """
        origin, previous = self._origin, -math.inf
        for frame in frames:
            channels = frame.layout.nb_channels
            speakers = tuple(channel.name for channel in frame.layout.channels) if channels > 2 else ("",) * channels
            if self.format in _TIMESTAMPED and frame.pts is not None:
                time = float(frame.pts * self._stream.time_base)
                step, advances, previous = time - origin - elapsed, time > previous, time
                if self._is_gap(step):
                    yield from ((self.rate, block) for block in self._gap(elapsed, step, speakers))
                    elapsed += round(step * self.rate) / self.rate
                elif step < -_JITTER_SECONDS and advances:  # the samples have drifted ahead of the container's clock
                    continue
                elif abs(step) > _JITTER_SECONDS:  # a new clock, as where two recordings were joined
                    origin += step
            elapsed += frame.samples / frame.sample_rate
            yield frame.sample_rate, Block(_samples(frame), speakers)

    def _gap(self, start: float, seconds: float, speakers: tuple[str, ...]) -> Iterator[Block]:
        """Yield the zeros that stand for `seconds` without audio, a second at a time."""
        if self.format == "ogg" and start:  # FFmpeg passes over a page with a wrong checksum
            self.remarks.append(f"{self.name}: {seconds:.1f} s from {start:.1f} s on are damaged or were not recorded.")
        zeros, frames = np.zeros((self.rate, len(speakers)), np.float32), round(seconds * self.rate)
        for done in range(0, frames, self.rate):
            yield Block(zeros[: frames - done], speakers, is_gap=not start or seconds >= _DROPOUT_SECONDS)

    def _resampled(self, blocks: Iterator[tuple[int, Block]]) -> Iterator[Block]:
        """Bring all blocks to the track's sample rate, since joined MP3s may differ in theirs."""
        for (rate, speakers), run in itertools.groupby(blocks, lambda pair: (pair[0], pair[1].speakers)):
            if rate == self.rate:
                yield from (block for _, block in run)
                continue
            check_rate(rate, self.name)
            resampler = soxr.ResampleStream(rate, self.rate, len(speakers))
            yield from (Block(resampler.resample_chunk(block.samples), speakers) for _, block in run)
            yield Block(resampler.resample_chunk(np.zeros((0, len(speakers)), np.float32), last=True), speakers)

    def _cut_off_error(self) -> AacError:
        """Return the error for a file that is shorter than it declares."""
        return AacError(f"{self.name}: the file is cut off; copy or download it again")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turn FFmpeg's errors into an `AacError` that names the file."""
        import av

        try:
            yield
        except av.FFmpegError as error:
            if self._container is None:
                raise AacError(f"{self.name}: damaged, or not {FORMAT_NAMES}") from error
            raise AacError(f"{self.name}: damaged or cut off ({error.strerror})") from error


def _with_first_page_in_place(packets: Iterator[Any]) -> Iterator[Any]:
    """Correct the timestamps of Ogg Vorbis's first page, which FFmpeg puts at 0 even if the stream begins later."""
    pages = (list(page) for _, page in itertools.groupby(packets, lambda packet: packet.pos))
    first, second = next(pages, []), next(pages, [])
    if second and all(packet.pts is not None for packet in (*first, second[0])):
        shift = second[0].pts - first[-1].pts - first[-1].duration
        for packet in first if shift * first[0].time_base > _JITTER_SECONDS else ():
            packet.pts += shift
    return itertools.chain(first, second, itertools.chain.from_iterable(pages))


def _samples(frame: Any) -> NDArray[np.float32]:
    """Return a frame's samples as (frames, channels), scaled to the same bits as libsndfile gives."""
    samples = frame.to_ndarray()
    samples = samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
    floats = samples.astype(np.float32, order="C")
    if samples.dtype.kind == "u":
        floats -= 128
    if samples.dtype.kind != "f":
        floats *= np.float32(2.0 ** (1 - 8 * samples.itemsize))
    return floats
