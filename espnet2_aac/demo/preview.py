"""What the page plays and draws: the mono audio that the model hears, and its spectrogram."""

import io
import math
from pathlib import Path

import matplotlib.image
import numpy as np
import soundfile
import torch
import torchaudio

from espnet2_aac.audio.windows import Window

_RATE = 16_000  # of the spectrogram
_MAX_PLAYED_RATE = 48_000
_COLUMNS, _BANDS = 1200, 128
_RANGE_DB = 70
_MEL = torchaudio.transforms.MelSpectrogram(_RATE, 1024, win_length=512, hop_length=80, n_mels=_BANDS)

# For some frequencies, their height in the picture as a share of it.
TICKS = {hz: math.log1p(hz / 700) / math.log1p(_RATE / 2 / 700) for hz in (500, 1000, 2000, 4000)}


class Preview:
    """Grows by a window at a time. It writes FLAC, since browsers play only some of the formats that we read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: soundfile.SoundFile | None = None
        self._power: list[torch.Tensor] = []  # each (bands, columns)

    def add(self, window: Window) -> None:
        rate = min(window.sample_rate, _MAX_PLAYED_RATE)
        if self._file is None:
            self._file = soundfile.SoundFile(self.path, "w", rate, 1, "PCM_16")
        self._file.write(window.at(rate).clip(-1, 1))
        first, last = (round(_COLUMNS * seconds / window.total_seconds) for seconds in (window.start, window.end))
        power = _MEL(torch.from_numpy(window.at(_RATE)))
        self._power.append(torch.nn.functional.adaptive_avg_pool1d(power, max(1, last - first)))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def spectrogram(self) -> bytes:
        """A JPEG, on the mel scale."""
        decibels = 10 * np.log10(torch.cat(self._power, dim=1).numpy() + 1e-12)
        top, picture = max(decibels.max(), -40), io.BytesIO()  # so that silence is dark
        matplotlib.image.imsave(
            picture, decibels, top - _RANGE_DB, top, "magma", "jpeg", "lower", pil_kwargs={"quality": 90}
        )
        return picture.getvalue()
