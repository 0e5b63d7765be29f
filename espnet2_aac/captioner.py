"""The Python API: a model and audio in, captions out."""

import logging
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.decode.rerank import add_scores, rerank
from espnet2_aac.decode.search import search
from espnet2_aac.encoders.base import extract_features
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.fileio.audio import Wave, Window, conform, read_windows, wave_digest, window_bounds
from espnet2_aac.settings.inference import InferenceConfig
from espnet2_aac.settings.model import RELEASED_MODEL
from espnet2_aac.store.load import load_model
from espnet2_aac.store.scorers import load_detector, load_embedder
from espnet2_aac.store.trained import TrainedModel
from espnet2_aac.validation import build

logger = logging.getLogger(__name__)

type AudioInput = str | os.PathLike[str] | np.ndarray | torch.Tensor

_MAX_CHANNELS = 64
_NEVER_PACKED = ("embedder", "fluency_detector")  # they name code and files, which a model file may not choose


@dataclass(frozen=True, kw_only=True)
class Caption(Hypothesis):
    """A candidate for the audio from `start` to `end`, in seconds."""

    start: float
    end: float


class Captioner:
    """Build one with `from_pretrained`."""

    def __init__(self, trained: TrainedModel, config: InferenceConfig, device: str) -> None:
        self._trained, self._config, self._device = trained, config, device
        self._embed = load_embedder(trained.card.embedder, config, device)
        self._is_fluent = load_detector(config, device)
        trained.to(device)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] = RELEASED_MODEL,
        *,
        method: str | None = None,
        embedder: str | os.PathLike[str] | None = None,
        fluency: bool | None = None,
        seed: int | None = None,
        device: str | torch.device | None = None,
        allow_import: bool = False,
    ) -> Self:
        """An option left at None is as the model was packed, or else as in the paper.

        Args:
            model: a packed zip, an experiment folder, or the authors' release as a folder or hub id.
            method: `sample`, with reranking, or `beam`, which needs no other model.
            embedder: a registered name, or a sentence-transformers model, in place of the model's own.
            fluency: whether FENSE's detector filters the candidates.
            seed: with the audio itself, decides the samples.
            device: by default a GPU, if there is one.
            allow_import: let the model's config import classes named as `package.module:Class`.
        """
        device = _usable_device(device)
        trained = load_model(os.fspath(model), allow_import)
        options = {"method": method, "embedder": embedder and os.fspath(embedder), "fluency": fluency, "seed": seed}
        given = {key: value for key, value in options.items() if value is not None}
        packed = {key: value for key, value in trained.card.inference.items() if key not in _NEVER_PACKED}
        config = build(InferenceConfig, packed | given, "the decoding options")
        if config.method == "sample" and not config.fluency and fluency is None:
            logger.info("This model was packed to decode without the fluency filter")
        return cls(trained, config, device)

    @property
    def max_seconds(self) -> float:
        """Longer audio is captioned in windows."""
        return self._trained.card.max_seconds

    def __call__(self, audio: AudioInput, sample_rate: int | None = None) -> list[Caption]:
        """The candidates, best first. For audio over `max_seconds`: each window's best, in order of time.

        Args:
            audio: a file, or samples as (N,), (channels, N) or (N, channels): floats in [−1, 1], or integers.
            sample_rate: of those samples.
        """
        windows = self.windows(audio, sample_rate)
        first = next(windows)
        if not (later := [nbest[0] for nbest in windows]):
            return first
        logger.warning("The audio is over %.1f s, so the result is one caption a window", self.max_seconds)
        return [first[0], *later]

    def windows(self, audio: AudioInput, sample_rate: int | None = None) -> Iterator[list[Caption]]:
        """The candidates of each window in turn. A file is read as far as needed, never as a whole."""
        rate = self._trained.card.encoder.sample_rate
        if isinstance(audio, str | os.PathLike):
            name, windows = os.fspath(audio), read_windows(Path(audio), rate, self.max_seconds)
        else:
            name, windows = "the audio", _array_windows(audio, sample_rate, rate, self.max_seconds)
        for window in windows:
            try:
                candidates = self._candidates(window.wave)
            except AacError as error:
                raise AacError(f"{name}: {error}") from error
            yield [Caption(**asdict(candidate), start=window.start, end=window.end) for candidate in candidates]

    def _candidates(self, wave: Wave) -> list[Hypothesis]:
        trained, config = self._trained, self._config
        features = extract_features(trained.encoder, [torch.from_numpy(wave).to(self._device)])
        lists = search(trained.model, trained.tokenizer.decode, features, [wave_digest(wave)], config)
        if config.method == "beam":
            return list(lists[0].hypotheses)
        return rerank(add_scores(lists, self._embed), config.rerank_conf, self._is_fluent)[0]


def _usable_device(device: str | torch.device | None) -> str:
    name = str(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError) as error:
        raise AacError(f"the device {name!r} cannot be used ({first_line(error)[:100]})") from error
    return name


def _array_windows(
    audio: np.ndarray | torch.Tensor, sample_rate: int | None, wanted_rate: int, max_seconds: float
) -> Iterator[Window]:
    if sample_rate is None or sample_rate <= 0:
        raise AacError("samples need their rate: captioner(samples, sample_rate)")
    if isinstance(audio, torch.Tensor):
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
    samples = np.asarray(audio)
    if (
        samples.ndim not in (1, 2)
        or samples.dtype.kind not in "fi"
        or (samples.ndim == 2 and not 0 < min(samples.shape) <= _MAX_CHANNELS)
    ):
        raise AacError(
            f"expected float or signed samples as (N,) or (channels, N), not {samples.dtype} {samples.shape}"
        )
    channels = np.atleast_2d(samples.T if samples.shape[0] > samples.shape[-1] else samples)
    full_scale = -np.iinfo(samples.dtype).min if samples.dtype.kind == "i" else 1
    for start, stop in window_bounds(channels.shape[1], sample_rate, max_seconds):
        wave = channels[:, start:stop].astype(np.float32).mean(axis=0) / np.float32(full_scale)
        yield Window(start / sample_rate, stop / sample_rate, conform(wave, sample_rate, wanted_rate, "the audio"))
