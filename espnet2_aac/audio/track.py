"""One audio track, decoded by FFmpeg to its end, whatever its header says.

The samples of an audio file to its end, even if it is several files that were joined.
"""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from espnet2_aac.audio.containers import is_wav, read_header, split_joined
from espnet2_aac.audio.sources import Source
from espnet2_aac.data.audio_files import FORMAT_NAMES, FORMATS
from espnet2_aac.errors import AacError

type Block = NDArray[np.float32]  # (frames, channels)

MAX_SAMPLE_RATE = 768_000

_OPTIONS = {
    "format_whitelist": ",".join(FORMATS),
    "protocol_whitelist": "none",
    "max_probe_packets": "1",  # looking for DTS inside a WAV takes 40 times as long as reading it
}
_WAV_PACKET_BYTES = 16_384  # the first is still searched for DTS, and each costs a call
_EXACT_LENGTH = ("flac", "aiff", "au", "nistsphere")  # their headers count the samples
_BARE_FRAMES = ("mp3", "aac")  # tags and junk may stand between their frames
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_RUN_UP_SECONDS = 1.0  # a lossy decoder needs earlier frames to give the right samples


def check_rate(rate: int, name: object) -> None:
    if not 1000 <= rate <= MAX_SAMPLE_RATE:
        raise AacError(f"{name}: a sample rate of {rate} Hz is outside 1,000 to {MAX_SAMPLE_RATE:,}")


class Track:
    """The first audio track of `source`, at `rate` or else the rate that it begins with. Close it after use."""

    def __init__(self, source: Source, rate: int = 0) -> None:
        self.name, self._source, self._header = source.name, source, read_header(source)
        self.remarks: list[str] = []  # about the last reading
        if self._header.cut_off:
            raise self._cut_off()
        self.rate = rate
        self._container: Any = None
        self._open()

    def close(self) -> None:
        if self._container is not None:
            self._container.close()

    def blocks(self, start: int = 0, stop: int | None = None) -> Generator[Block, None, int | None]:
        """The frames from `start` to `stop`. Returns the track's length if it ends before `stop`."""
        self.remarks = []
        if (tracks := len(self._container.streams.audio)) > 1:
            self.remarks.append(f"{self.name}: has {tracks} audio tracks, of which only the first is used.")
        with self._reporting():
            position, frames = self._frames_from(start)
            for block in self._at_rate(frames):
                first, position = position, position + len(block)
                if position > start:
                    yield block[max(0, start - first) : None if stop is None else stop - first]
                if stop is not None and position >= stop:
                    return None
        declared = (self._stream.duration or 0) * self._stream.time_base
        missing = round(declared * self.rate) - position
        if self.format in _EXACT_LENGTH and missing > (self._first_rate != self.rate):  # resampling rounds
            raise self._cut_off()
        if self.format == "ogg" and missing > 0.2 * self.rate:  # FFmpeg passes over a page with a wrong checksum
            self.remarks.append(f"{self.name}: {missing / self.rate:.1f} s are damaged, and were passed over.")
        return position

    def _open(self) -> None:
        import av

        self.close()
        options, wav = dict(_OPTIONS), is_wav(self._source)
        if wav:
            options |= {"max_size": str(_WAV_PACKET_BYTES), "ignore_length": str(int(self._header.understated))}
        with self._reporting():
            reader: Any = self._source.part(0, self._source.size)
            self._container = av.open(reader, "r", "wav" if wav else None, container_options=options)
            self.format = self._container.format.name.split(",")[0]
            if not self._container.streams.audio:
                raise AacError(f"{self.name}: has no audio track")
            self._stream = self._container.streams.audio[0]
            # Writers of G.726 disagree on the order of its bits, and the wrong one decodes to noise.
            if self._stream.codec_context is None or "g726" in self._stream.codec_context.name:
                raise AacError(f"{self.name}: its audio has a codec that cannot be read; convert it to FLAC")
            self._stream.codec_context.thread_count = 1
            if self.format == "flac":
                self._stream.codec_context.options = {"err_detect": "crccheck+explode"}
            self._decoder: Any = None
            if self._source.at(0, 4) == b"RIFX" and (codec := self._stream.codec_context).name.endswith("le"):
                # FFmpeg reads the header of a big-endian WAV, but takes its samples for little-endian.
                self._decoder = av.CodecContext.create(codec.name.removesuffix("le") + "be", "r")
                self._decoder.sample_rate, self._decoder.layout = codec.sample_rate, codec.layout
            frames = self._decode()
            if (first := next(frames, None)) is None:
                raise AacError(f"{self.name}: too short: it holds no samples")
        if first.format.name.startswith("s64"):
            raise AacError(f"{self.name}: samples of 64-bit integers cannot be read; convert it to FLAC")
        self._first_rate, self.rate = first.sample_rate, self.rate or first.sample_rate
        self.channels: int = first.layout.nb_channels
        check_rate(self.rate, self.name)
        self._origin = first.pts or 0
        self._unread: Iterator[Any] | None = itertools.chain([first], frames)

    def _frames_from(self, start: int) -> tuple[int, Iterator[Any]]:
        """Frames that begin at or before `start`, and the position of the first."""
        target = start / self.rate - _RUN_UP_SECONDS
        if target > 0 and (found := self._seek(target, start)):
            return found
        if self._unread is None:
            self._open()
        frames, self._unread = self._unread, None
        return 0, frames or iter(())

    def _seek(self, seconds: float, start: int) -> tuple[int, Iterator[Any]] | None:
        """None where that does not lead to a frame before `start`, as past the end."""
        import av

        self._unread, time_base = None, self._stream.time_base
        try:
            self._container.seek(self._origin + int(seconds / time_base), stream=self._stream)
        except av.FFmpegError:
            return None
        if self._decoder:
            self._decoder.flush_buffers()
        frames, found = self._decode(), None
        for frame in frames:  # the first timestamps after a seek may be guesses, so take the last that will do
            if frame.pts is None or frame.sample_rate != self.rate:
                return None
            position = round((frame.pts - self._origin) * time_base * self.rate)
            if position > start:
                return found and (found[0], itertools.chain([found[1], frame], frames))
            found = position, frame
        return found and (found[0], iter([found[1]]))

    def _decode(self) -> Iterator[Any]:
        import av

        damaged = decoded = False
        expected, remark = math.inf, f"{self.name}: some frames are damaged, and were passed over."
        for packet in self._container.demux(self._stream):
            try:
                frames = self._decoder.decode(packet) if self._decoder else packet.decode()
            except av.InvalidDataError:
                if self.format not in _BARE_FRAMES:
                    raise
                damaged |= decoded and not bytes(packet).startswith(_TAGS)
                continue
            if frames and damaged and remark not in self.remarks:  # so junk around all the sound does not count
                self.remarks.append(remark)
            if frames and self.format == "flac" and frames[0].pts is not None:  # its parser drops damaged frames
                if frames[0].pts > expected:
                    raise AacError(
                        f"{self.name}: damaged: frames are missing at {expected / frames[0].sample_rate:.1f} s"
                    )
                expected = frames[-1].pts + frames[-1].samples
            decoded |= bool(frames)
            yield from frames

    def _at_rate(self, frames: Iterator[Any]) -> Iterator[Block]:
        """Joined MP3s may differ in their rate and channels."""
        for (rate, channels), run in itertools.groupby(frames, lambda f: (f.sample_rate, f.layout.nb_channels)):
            if rate == self.rate:
                yield from map(_block, run)
                continue
            check_rate(rate, self.name)
            resampler = soxr.ResampleStream(rate, self.rate, channels)
            yield from (resampler.resample_chunk(_block(frame)) for frame in run)
            yield resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)

    def _cut_off(self) -> AacError:
        return AacError(f"{self.name}: the file is cut off; copy or download it again")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        import av

        try:
            yield
        except av.FFmpegError as error:
            if self._container is None:
                raise AacError(f"{self.name}: damaged, or not {FORMAT_NAMES} audio") from error
            raise AacError(f"{self.name}: damaged or cut off ({error.strerror})") from error


def _block(frame: Any) -> Block:
    """Scaled as libsndfile does, so that WAV and FLAC give the same bits with either."""
    samples = frame.to_ndarray()
    samples = samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
    block = samples.astype(np.float32, order="C")
    if samples.dtype.kind == "u":
        block -= 128
    if samples.dtype.kind != "f":
        block *= np.float32(2.0 ** (1 - 8 * samples.itemsize))
    return block


class Recording:
    """At the rate that `source` begins with. Close it after use."""

    def __init__(self, source: Source) -> None:
        self.name, self._parts = source.name, split_joined(source)
        self._track, self._open_part = Track(self._parts[0]), 0
        self._lengths: dict[int, int] = {}  # of the parts that have been read to their ends
        self.rate = self._track.rate
        self.is_lossless_mono = self._track.channels == len(self._parts) == 1 and self._track.format in ("wav", "flac")
        self.remarks: list[str] = []  # about the last reading

    def close(self) -> None:
        self._track.close()

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Block]:
        """The frames from `start` to `stop`, or as many of them as there are."""
        self.remarks, before = [], 0
        for number, part in enumerate(self._parts):
            if number not in self._lengths or start < before + self._lengths[number]:
                if number != self._open_part:
                    self._track.close()
                    self._track, self._open_part = Track(part, self.rate), number
                length = yield from self._track.blocks(max(0, start - before), None if stop is None else stop - before)
                self.remarks += [remark for remark in self._track.remarks if remark not in self.remarks]
                if length is None:
                    return
                self._lengths[number] = length
            before += self._lengths[number]
