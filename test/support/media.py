"""Audio files in the formats and states in which people have them."""

import io

import av
import numpy as np

from espnet2_aac.audio.clips import clip_seconds
from espnet2_aac.data.datadir import Clip

CODECS = {
    "mp3": "libmp3lame",
    "m4a": "aac",
    "mp4": "aac",
    "aac": "aac",
    "webm": "libopus",
    "opus": "libopus",
    "flac": "flac",
    "wma": "wmav2",
    "ac3": "ac3",
    "eac3": "eac3",
    "wv": "wavpack",
    "avi": "pcm_s16le",
    "ts": "aac",
    "mpg": "mp2",
    "flv": "aac",
}
_MUXERS = {"m4a": "ipod", "aac": "adts", "wma": "asf", "ts": "mpegts", "mpg": "mpeg", "mkv": "matroska", "ogv": "ogg"}


class Pipe(io.RawIOBase):
    """What is written to it cannot be mended afterwards, so headers keep their unset lengths."""

    def __init__(self):
        self.data = bytearray()

    def writable(self):
        return True

    def write(self, data):
        self.data += data
        return len(data)


def duration(path):
    """The length of an audio file in seconds."""
    return clip_seconds(Clip(path.name, path, path.name))


def sweep(seconds, rate=48000):
    """A tone that keeps rising, so that no stretch of it resembles another."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (200 + 600 * time / seconds) * time)).astype(np.float32)


def encode(path, waves, rate=48000, piped=False, **options):
    """Write mono `waves`, one after the other, by the path's suffix. An mp4 gets a video track before them."""
    suffix, target = path.suffix[1:], Pipe() if piped else str(path)
    with av.open(target, "w", _MUXERS.get(suffix, suffix), options) as container:
        video = container.add_stream("mpeg4", 1, width=16, height=16) if suffix == "mp4" else None
        stream, position = container.add_stream(CODECS[suffix], rate, layout="mono"), 0
        if suffix == "wma":
            stream.bit_rate = 96_000
        if video:
            container.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode(None)])
        for wave in waves:
            frame = av.AudioFrame.from_ndarray(wave[None], "flt", "mono")
            frame.sample_rate, frame.pts = rate, position
            position += len(wave)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    if piped:
        path.write_bytes(target.data)
    return path


def write_video(path, *tracks, codec="aac", rate=16000, clock=0, default=None):
    """Write a video with audio tracks, each a dict of mono waves by their starts in seconds.

    All timestamps count from `clock`. `default` is the number of the track that is flagged so.
    """
    with av.open(str(path), "w", _MUXERS.get(path.suffix[1:], path.suffix[1:])) as container:
        video = container.add_stream({".flv": "flv", ".ogv": "libvpx"}.get(path.suffix, "mpeg2video"), 25)
        video.width = video.height = 16
        streams = [container.add_stream(codec, rate, layout="mono") for _ in tracks]
        for number, stream in enumerate(streams):
            stream.disposition = int(av.stream.Disposition.default) if number == default else 0
        packets = []
        for number in range(25):
            picture = av.VideoFrame(16, 16, "yuv420p")
            picture.pts = 25 * clock + number
            packets += video.encode(picture)
        packets += video.encode(None)
        for stream, waves in zip(streams, tracks, strict=True):
            # Encoders count samples, so the packets are moved to their times afterwards.
            counted, encoded = np.cumsum([0, *map(len, waves.values())])[:-1], []
            for wave, position in zip(waves.values(), counted, strict=True):
                frame = av.AudioFrame.from_ndarray(wave[None], "flt", "mono")
                frame.sample_rate, frame.pts = rate, int(position)
                encoded += stream.encode(frame)
            for packet in *encoded, *stream.encode(None):
                index = max(0, np.searchsorted(counted, packet.pts, "right") - 1)
                packet.pts = packet.dts = packet.pts + round((clock + list(waves)[index]) * rate) - int(counted[index])
                packets.append(packet)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def dither(seconds, rate=16000):
    """Silence as an editor saves it with 16 bits: triangular noise of one step."""
    steps = np.random.default_rng(0).triangular(-1, 0, 1, round(seconds * rate)).round()
    return (steps / 32768).astype(np.float32)
