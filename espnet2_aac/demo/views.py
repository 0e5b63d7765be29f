"""Makes what the page shows: the HTML of results, the audio for its player, and the spectrogram."""

import base64
import io
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib.image
import numpy as np
import soundfile
import torch
import torchaudio
from jinja2 import Environment, PackageLoader, StrictUndefined

from espnet2_aac.audio.windows import Window
from espnet2_aac.demo.uploads import Part, Timeline
from espnet2_aac.inference.captioner import Caption
from espnet2_aac.inference.subtitles import SUBTITLES

_RATE = 16_000  # of the spectrogram
_MAX_PLAYED_RATE = 48_000
_COLUMNS, _BANDS = 1200, 128
_RANGE_DB = 70
_MEL = torchaudio.transforms.MelSpectrogram(_RATE, 1024, win_length=512, hop_length=80, n_mels=_BANDS)

# For some frequencies, their height in the picture as a share of it.
_TICKS = {hz: math.log1p(hz / 700) / math.log1p(_RATE / 2 / 700) for hz in (500, 1000, 2000, 4000)}
_TEMPLATES = Environment(
    loader=PackageLoader("espnet2_aac.demo"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


class Preview:
    """Collects the mono audio that the model hears, a window at a time, as a file to play and a spectrogram.

    The file is a FLAC, since browsers play only some of the formats that we read.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: soundfile.SoundFile | None = None
        self._power = torch.zeros(_BANDS, _COLUMNS)

    def add(self, window: Window) -> None:
        """Append a window, after silence for any gap before it, so that the player's times are the upload's."""
        rate = min(window.sample_rate, _MAX_PLAYED_RATE)
        if self._file is None:
            self._file = soundfile.SoundFile(self.path, "w", rate, 1, "PCM_16")
        for position in range(self._file.frames, start := round(window.start * rate), rate):
            self._file.write(np.zeros(min(rate, start - position), np.int16))
        self._file.write(window.at(rate).clip(-1, 1))
        first, last = (round(_COLUMNS * seconds / window.total_seconds) for seconds in (window.start, window.end))
        power = _MEL(torch.from_numpy(window.at(_RATE)))
        self._power[:, first:last] = torch.nn.functional.adaptive_avg_pool1d(power, max(1, last - first))

    def close(self) -> None:
        """Finish the FLAC file, if any audio was written to it."""
        if self._file is not None:
            self._file.close()

    def spectrogram(self) -> bytes:
        """Return the mel spectrogram of the audio so far as a JPEG."""
        decibels = 10 * np.log10(self._power.numpy() + 1e-12)
        top, picture = max(decibels.max(), -40), io.BytesIO()  # so that silence is dark
        matplotlib.image.imsave(
            picture, decibels, top - _RANGE_DB, top, "magma", "jpeg", "lower", pil_kwargs={"quality": 90}
        )
        return picture.getvalue()


def render(template: str, **values: object) -> str:
    """Fill the HTML template of this name. Every text is escaped."""
    return _TEMPLATES.get_template(f"{template}.html").render(values)


def render_result(timeline: Timeline, audio_url: str, spectrogram: bytes) -> str:
    """Return the HTML of an upload's captions, with its spectrogram, player and subtitles."""
    return render(
        "result",
        timeline=timeline,
        seconds=timeline.parts[-1].end,
        runs=[list(run) for _, run in itertools.groupby(timeline.parts, lambda part: part.caption)],
        audio_url=audio_url,
        picture_url=_data_url(spectrogram, "image/jpeg"),
        ticks=_TICKS,
        subtitles={suffix: _data_url(timeline.subtitles(suffix).encode(), f"text/{suffix}") for suffix in SUBTITLES},
    )


def render_rating(typed: str, rated: Sequence[Caption], part: Part, is_whole: bool) -> str:
    """Return the HTML that compares a typed caption, the first of `rated`, with the model's, which follow it."""
    visitors, *others = rated
    ahead = sum(other.score > visitors.score and other.text != visitors.text for other in others)
    return render("rating", typed=typed, rated=visitors, others=others, part=part, ahead=ahead, is_whole=is_whole)


def _clock(seconds: float) -> str:
    """Format a time as a player does, as in `1:05.5`."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}".removesuffix(".0")


def _data_url(content: bytes, kind: str) -> str:
    """Return a `data:` URL that holds `content`, whose media type is `kind`."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


_TEMPLATES.filters["clock"] = _clock
