"""Audio files in the formats and states in which people have them."""

import io

import av
import numpy as np

CODECS = {
    "mp3": "libmp3lame",
    "m4a": "aac",
    "mp4": "aac",
    "aac": "aac",
    "webm": "libopus",
    "opus": "libopus",
    "flac": "flac",
}


class Pipe(io.RawIOBase):
    """What is written to it cannot be mended afterwards, so headers keep their unset lengths."""

    def __init__(self):
        self.data = bytearray()

    def writable(self):
        return True

    def write(self, data):
        self.data += data
        return len(data)


def sweep(seconds, rate=48000):
    """A tone that keeps rising, so that no stretch of it resembles another."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (200 + 600 * time / seconds) * time)).astype(np.float32)


def encode(path, waves, rate=48000, piped=False, **options):
    """Write mono `waves`, one after the other, by the path's suffix. An mp4 gets a video track before them."""
    suffix, target = path.suffix[1:], Pipe() if piped else str(path)
    with av.open(target, "w", {"m4a": "ipod", "aac": "adts"}.get(suffix, suffix), options) as container:
        video = container.add_stream("mpeg4", 1, width=16, height=16) if suffix == "mp4" else None
        stream, position = container.add_stream(CODECS[suffix], rate, layout="mono"), 0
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
