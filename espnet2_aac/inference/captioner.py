"""The Python API: a model and audio in, captions out."""

import itertools
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch

from espnet2_aac.audio.containers import Encoded
from espnet2_aac.audio.windows import Window, audio_windows
from espnet2_aac.config import Conf
from espnet2_aac.config.inference import InferenceConfig
from espnet2_aac.config.model import NO_AUDIO, RELEASED_MODEL
from espnet2_aac.config.validation import build
from espnet2_aac.data.captions import MAX_CAPTION_CHARACTERS, normalize_caption
from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.devices import usable_device
from espnet2_aac.errors import AacError
from espnet2_aac.inference.pipeline import Pipeline
from espnet2_aac.inference.rerankers import reranking_embedders
from espnet2_aac.model_io.load import load_members
from espnet2_aac.model_io.trained import TrainedModel
from espnet2_aac.progress import progress

logger = logging.getLogger(__name__)

type Name = str | os.PathLike[str]
type AudioInput = Encoded | Window | np.ndarray | torch.Tensor | Mapping[str, Any]

_BATCHES_SORTED = 3
_NEVER_PACKED = ("embedder", "fluency_detector")  # they name code and files, which a model file may not choose


@dataclass(frozen=True, kw_only=True)
class Caption(Hypothesis):
    """A candidate for the audio from `start` to `end`, in seconds."""

    start: float
    end: float


class Captioner:
    """Build one with `from_pretrained`. Threads can share it."""

    def __init__(self, trained: TrainedModel | Sequence[TrainedModel], config: InferenceConfig, device: str) -> None:
        members = [trained] if isinstance(trained, TrainedModel) else trained
        if any(member.card.encoder.sample_rate == NO_AUDIO for member in members):
            raise AacError(
                "the model was trained on features of one's own (feats_type: extracted), so it cannot caption audio. "
                "Give it a data directory with a feats.scp: run.sh --inference_aac_model MODEL --test_sets NAME"
            )
        if config.uses_embedder:
            reranking_embedders([model.member for model in members], config.embedder)
        self._pipeline = Pipeline([model.card for model in members], lambda: members, config, device)
        self._pipeline.load()

    @classmethod
    def from_pretrained(
        cls,
        model: Name | Sequence[Name] = RELEASED_MODEL,
        *,
        method: str | None = None,
        embedder: Name | None = None,
        fluency: bool | None = None,
        seed: int | None = None,
        precision: str | None = None,
        device: str | torch.device | None = None,
        allow_import: bool = False,
    ) -> Self:
        """An option left at None is as the model was packed, or else as in the paper.

        Args:
            model: a packed zip, an experiment folder, or the authors' release as a folder or hub id.
                A list of them is an ensemble.
            method: `sample`, with reranking, or `beam`, which needs no other model.
            embedder: a registered name, or a sentence-transformers model, in place of the model's own.
            fluency: whether FENSE's detector filters the candidates.
            seed: with the audio itself, decides the samples.
            precision: `fp32`, `bf16`, or on a CPU `int8`.
            device: by default a GPU, if there is one.
            allow_import: let the model's config import classes named as `package.module:Class`.
        """
        models: Sequence[Any] = model if isinstance(model, list | tuple) else [model]
        if not all(isinstance(name, str | os.PathLike) for name in (*models, "" if embedder is None else embedder)):
            raise AacError("the model and the embedder are each named by a path or other text")
        if not isinstance(allow_import, bool):
            raise AacError(f"allow_import must be True or False, not {allow_import!r}")
        device = usable_device(device)
        members = load_members(list(map(os.fspath, models)), allow_import)
        options = {"method": method, "embedder": embedder and os.fspath(embedder), "fluency": fluency, "seed": seed}
        given = {key: value for key, value in options.items() if value is not None}
        given |= {} if precision is None else {"precision": precision}
        packed = _agreed_settings(members, ignored=[*_NEVER_PACKED, *given])
        config = build(InferenceConfig, packed | given, "the decoding options")
        if config.method == "sample" and not config.fluency and fluency is None:
            logger.info("This model was packed to decode without the fluency filter")
        return cls(members, config, device)

    @property
    def max_seconds(self) -> float:
        """Longer audio is captioned in windows."""
        return min(card.max_seconds for card in self._pipeline.cards)

    def __call__(self, audio: AudioInput, sample_rate: int | None = None, **options: Any) -> list[Caption]:
        """The candidates, best first. For audio over `max_seconds`: each window's best, in order of time.

        Args:
            audio: a path, a file's bytes or a binary file object. Or samples as (N,), (channels, N) or
                (N, channels): floats in [−1, 1], or integers. Or Hugging Face's audio dict.
            sample_rate: of those samples.
            options: for this call: `method`, `seed`, `fluency`, `rerank_conf`, and the keys of the method's
                `sample_conf` or `beam_conf`, such as `temperature`.
        """
        windows = self.windows(audio, sample_rate, **options)
        first = next(windows)
        if not (later := [nbest[0] for nbest in windows]):
            return first
        logger.warning("The audio is over %.1f s, so the result is one caption a window", self.max_seconds)
        return [first[0], *later]

    def windows(self, audio: AudioInput, sample_rate: int | None = None, **options: Any) -> Iterator[list[Caption]]:
        """The candidates of each window in turn. Only one window of a file is in memory at a time."""
        pipeline = self._with(options)
        for window in audio_windows(audio, self.max_seconds, sample_rate):
            yield _caption(pipeline, [window])[0]

    def batch(self, clips: Iterable[AudioInput], sample_rate: int | None = None, **options: Any) -> list[list[Caption]]:
        """For each clip, what a single call returns. Clips of like length are decoded together."""
        pipeline, found = self._with(options), dict[int, list[list[Caption]]]()
        for part in itertools.batched(self._numbered_windows(clips, sample_rate), self._windows_at_once):
            numbers, windows = zip(*part, strict=True)
            for number, nbest in zip(numbers, _caption_by_length(pipeline, windows), strict=True):
                found.setdefault(number, []).append(nbest)
        if any(len(lists) > 1 for lists in found.values()):
            logger.warning("Some clips are over %.1f s, so their result is one caption a window", self.max_seconds)
        return [lists[0] if len(lists) == 1 else [nbest[0] for nbest in lists] for lists in found.values()]

    def embed_audio(self, clips: Iterable[AudioInput], sample_rate: int | None = None) -> np.ndarray:
        """Unit vectors (N, E) in the space of `embed_text`. A long clip has the mean direction of its windows."""
        sizes, sums = self._embedding_sizes(), dict[int, np.ndarray]()
        for number, window in self._numbered_windows(clips, sample_rate):
            sums[number] = sums.get(number, 0) + _joined(self._pipeline.embed_audio(window))
        rows = np.array(list(sums.values()), np.float32).reshape(len(sums), sum(sizes))
        return _joined(np.split(rows, np.cumsum(sizes)[:-1], axis=1))

    def embed_text(self, captions: Sequence[str]) -> np.ndarray:
        """Unit vectors (N, E), whose product with a clip's is the caption's `similarity`."""
        texts, sizes = _normalized(captions), self._embedding_sizes()
        return _joined(self._pipeline.embed_text(texts)) if texts else np.zeros((0, sum(sizes)), np.float32)

    def score(self, audio: AudioInput, captions: Sequence[str], sample_rate: int | None = None) -> list[Caption]:
        """Captions of one's own as candidates, normalised, in the given order."""
        texts = _normalized(captions)
        window = next(audio_windows(audio, self.max_seconds, sample_rate))
        if not window.is_whole and window is not audio:
            raise AacError(f"{window.name}: is over {self.max_seconds:.1f} s, so no one caption is scored for it")
        found = self._pipeline.given(window, texts) if texts else []
        return [Caption(**asdict(candidate), start=window.start, end=window.end) for candidate in found]

    @property
    def _batch_size(self) -> int:
        return self._pipeline.config.clips_at_once(self._pipeline.device)

    @property
    def _windows_at_once(self) -> int:
        """So many are in memory, to be grouped by length."""
        return _BATCHES_SORTED * self._batch_size

    def _caption_windows(self, windows: Sequence[Window]) -> list[list[Caption]]:
        return _caption_by_length(self._pipeline, windows)

    def _with(self, options: dict[str, Any]) -> Pipeline:
        return self._pipeline.searching(self._pipeline.config.for_one_call(options)) if options else self._pipeline

    def _numbered_windows(self, clips: Iterable[AudioInput], sample_rate: int | None) -> Iterator[tuple[int, Window]]:
        is_one = isinstance(clips, str | bytes | Mapping) or hasattr(clips, "read") or getattr(clips, "ndim", 2) < 2
        if is_one or not isinstance(clips, Iterable):
            raise AacError("expected a list of clips, not one clip")
        for number, clip in enumerate(progress(clips, "clips")):
            try:
                yield from ((number, window) for window in audio_windows(clip, self.max_seconds, sample_rate))
            except AacError as error:
                raise AacError(f"clips[{number}]: {error}") from error

    def _embedding_sizes(self) -> list[int]:
        sizes = [card.embedder.size for card in self._pipeline.cards if card.embedder]
        if len(sizes) < len(self._pipeline.cards):
            raise AacError("the model was trained without an embedder, so it has no space of audio and text")
        return sizes


def _agreed_settings(members: Sequence[TrainedModel], ignored: Collection[str]) -> Conf:
    """Return the decoding settings that all packed members share, so that their order changes nothing."""
    packed = [member.card.inference for member in members if member.card.inference]
    agreed = _common_values([{key: conf[key] for key in conf if key not in ignored} for conf in packed])
    if "scorers_conf" in agreed:  # a scorer's settings go with its weight
        weights = agreed.get("rerank_conf", {})
        agreed["scorers_conf"] = {name: conf for name, conf in agreed["scorers_conf"].items() if name in weights}
    return agreed


def _common_values(confs: Sequence[Conf], prefix: str = "") -> Conf:
    """Return the keys, at any depth, that have one value in all of `confs`, and log each of the others."""
    common: Conf = {}
    for key in dict.fromkeys(key for conf in confs for key in conf):
        values = [conf.get(key) for conf in confs]
        if all(isinstance(value, dict) for value in values):
            common[key] = _common_values([conf[key] for conf in confs], f"{prefix}{key}.")
        elif all(value == values[0] for value in values):
            common[key] = values[0]
        else:
            logger.warning("The members differ in %r, %s, so the paper's value is used", prefix + key, values)
    return common


def _caption_by_length(pipeline: Pipeline, windows: Sequence[Window]) -> list[list[Caption]]:
    order, found = (
        sorted(range(len(windows)), key=lambda i: windows[i].end - windows[i].start),
        dict[int, list[Caption]](),
    )
    for group in itertools.batched(order, pipeline.config.clips_at_once(pipeline.device)):
        found.update(zip(group, _caption(pipeline, [windows[index] for index in group]), strict=True))
    return [nbest for _, nbest in sorted(found.items())]


def _caption(pipeline: Pipeline, windows: Sequence[Window]) -> list[list[Caption]]:
    try:
        lists = pipeline(windows)
    except AacError as error:
        if len(windows) > 1:  # one at a time, to name the one at fault
            return [_caption(pipeline, [window])[0] for window in windows]
        raise AacError(f"{windows[0].name}: {error}") from error
    return [
        [Caption(**asdict(candidate), start=window.start, end=window.end) for candidate in candidates]
        for window, candidates in zip(windows, lists, strict=True)
    ]


def _normalized(captions: Sequence[str]) -> list[str]:
    if not isinstance(captions, list | tuple) or not all(isinstance(caption, str) for caption in captions):
        raise AacError("the captions must be a list of texts")
    for caption in captions:
        if len(caption) > MAX_CAPTION_CHARACTERS or not normalize_caption(caption):
            raise AacError(f"the caption {caption[:60]!r} has no word, or over {MAX_CAPTION_CHARACTERS} characters")
    return list(map(normalize_caption, captions))


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The members' vectors (..., E) end to end, scaled so that a product is the mean of the members' cosines."""
    units = [part / np.maximum(np.linalg.norm(part, axis=-1, keepdims=True), 1e-12) for part in parts]
    return (np.concatenate(units, axis=-1) / len(parts) ** 0.5).astype(np.float32)
