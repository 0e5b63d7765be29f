"""Subtitles as FFmpeg reads them."""

import av


def read_subtitles(path):
    """(start, end, text) for each cue. Any markup that FFmpeg finds stays in the text, in ASS's form."""
    with av.open(str(path)) as container:
        assert container.format.name == {".srt": "srt", ".vtt": "webvtt"}[path.suffix]
        return [
            (float(p.pts * p.time_base), float((p.pts + p.duration) * p.time_base), cue.ass.decode().split(",", 8)[8])
            for p in container.demux()
            if p.size
            for cue in p.decode()
        ]
