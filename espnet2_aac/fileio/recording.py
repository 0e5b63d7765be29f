"""The samples of an audio file, decoded by FFmpeg to the file's end, whatever its header says."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.containers import FORMAT_NAMES, FORMATS, is_wav, read_header
from espnet2_aac.fileio.sources import Source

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


class Recording:
    """The first audio track of `source`, at the rate that it begins with. Close it after use."""

    def __init__(self, source: Source) -> None:
        self.name, self._source, self._header = source.name, source, read_header(source)
        self.remarks: list[str] = []  # about the last reading
        if self._header.cut_off:
            raise self._cut_off()
        if self._header.joined:
            raise AacError(f"{self.name}: holds several WAV files end to end; join them with an audio tool")
        self._container: Any = None
        self._open()

    def close(self) -> None:
        if self._container is not None:
            self._container.close()

    @property
    def declared_frames(self) -> int:
        """By the header, which may be an estimate; 0 if it does not say."""
        return round((self._stream.duration or 0) * self._stream.time_base * self.rate)

    @property
    def has_exact_length(self) -> bool:
        return self.format in _EXACT_LENGTH and self.declared_frames > 0

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Block]:
        """The frames from `start` to `stop`, or as many of them as there are."""
        self.remarks = []
        with self._reporting():
            position, frames = self._frames_from(start)
            for block in self._at_first_rate(frames):
                first, position = position, position + len(block)
                if position > start:
                    yield block[max(0, start - first) : None if stop is None else stop - first]
                if stop is not None and position >= stop:
                    return
        missing = self.declared_frames - position
        if self.has_exact_length and missing > 0:
            raise self._cut_off()
        if self.format == "ogg" and missing > 0.2 * self.rate:  # FFmpeg passes over a page with a wrong checksum
            self.remarks.append(f"{self.name}: {missing / self.rate:.1f} s are damaged, and were passed over.")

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
            frames = self._decode()
            if (first := next(frames, None)) is None:
                raise AacError(f"{self.name}: too short: it holds no samples")
        if first.format.name.startswith("s64"):
            raise AacError(f"{self.name}: samples of 64-bit integers cannot be read; convert it to FLAC")
        self.rate: int = first.sample_rate
        self.channels: int = first.layout.nb_channels
        check_rate(self.rate, self.name)
        self._origin = first.pts or 0
        self._unread: Iterator[Any] | None = itertools.chain([first], frames)

    def _frames_from(self, start: int) -> tuple[int, Iterator[Any]]:
        """Frames that begin at or before `start`, and the position of the first."""
        target = start / self.rate - _RUN_UP_SECONDS
        if target > 0 and not self._header.chained and (found := self._seek(target, start)):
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
        expected = math.inf
        for packet in self._container.demux(self._stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if self.format not in _BARE_FRAMES:
                    raise
                damaged |= decoded and not bytes(packet).startswith(_TAGS)
                continue
            if frames and damaged and not self.remarks:  # so junk before or after all the sound does not count
                self.remarks.append(f"{self.name}: some frames are damaged, and were passed over.")
            if frames and self.format == "flac" and frames[0].pts is not None:  # its parser drops damaged frames
                if frames[0].pts > expected:
                    raise AacError(f"{self.name}: damaged: frames are missing at {expected / self.rate:.1f} s")
                expected = frames[-1].pts + frames[-1].samples
            decoded |= bool(frames)
            yield from frames

    def _at_first_rate(self, frames: Iterator[Any]) -> Iterator[Block]:
        """Joined streams may differ in their rate and channels."""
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
