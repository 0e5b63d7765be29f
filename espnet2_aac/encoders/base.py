"""What an audio encoder is, and how the rest of the toolkit builds and calls one.

In place of an encoder, where the features are a user's own (`feats_type: extracted`).
"""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from espnet2_aac.config import Conf
from espnet2_aac.config.model import NO_AUDIO, streams_of
from espnet2_aac.devices import inference_kernels
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError

type Augment = Callable[[Tensor], Tensor]  # one clip's spectrogram (frames, bins), in and out

_GPU_BATCH_SECONDS = 400


class AudioEncoder(nn.Module, ABC):
    """Waveforms to features, with the signature of ESPnet's `AbsEncoder`.

    Subclassing is optional. Two more things are optional and found by name: a `forward` parameter
    `augment`, for SpecAugment, and a method `portable_conf()`, which returns the arguments that build the
    same network without reading any file.
    """

    sample_rate: int
    bands: int = 1  # tokens per time step, which follow each other in the output

    @abstractmethod
    def output_size(self) -> int:
        """The width of a token."""

    @abstractmethod
    def forward(self, wave: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Padded samples (B, N) and their counts (B,) to padded tokens (B, P, D) and their counts (B,)."""


def build_encoder(name: str, conf: Conf, seed: int = 0) -> AudioEncoder:
    """In evaluation mode. Weights that it does not load are the same on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        encoder = ENCODERS.build(name, conf)
    if not isinstance(encoder, nn.Module) or not hasattr(encoder, "output_size"):
        raise AacError(f"the encoder {name!r} must be a torch.nn.Module with an output_size() method")
    if not isinstance(getattr(encoder, "sample_rate", None), int):
        raise AacError(f"the encoder {name!r} must declare its sample_rate, as a whole number")
    encoder.eval()
    return encoder  # type: ignore[return-value]


def has_random_weights(name: str, conf: Conf, encoder: nn.Module) -> bool:
    """Whether another seed builds other parameters than `encoder`'s. Built-ins say so in their settings."""
    if len(streams := streams_of(name, conf)) > 1:
        members = zip(streams, encoder.get_submodule("streams").children(), strict=True)
        return any(has_random_weights(own.encoder, own.encoder_conf, member) for own, member in members)
    if name.lower() in ENCODERS.built_in:
        return conf.get("checkpoint", "") is None
    pairs = zip(encoder.parameters(), build_encoder(name, conf, seed=1).parameters(), strict=True)
    return not all(torch.equal(*pair) for pair in pairs)


def portable_conf(encoder: Any, conf: Conf) -> Conf:
    """The arguments that build `encoder` again, as JSON stores them. `conf` are those that built it."""
    return json.loads(json.dumps(encoder.portable_conf() if hasattr(encoder, "portable_conf") else conf))


def chosen_layers(layer: int | list[int], count: int) -> list[int]:
    """The setting `layer` as a list, checked against the network's `count` of blocks."""
    layers = layer if isinstance(layer, list) else [layer]
    if not layers or not all(1 <= number <= count for number in layers):
        raise AacError(f"encoder_conf: layer must be from 1 to {count}, not {layer}")
    if layers != sorted(set(layers)):
        raise AacError(f"encoder_conf: several layers must be in rising order, not {layer}")
    return layers


def takes_augment(encoder: Any) -> bool:
    return "augment" in inspect.signature(encoder.forward).parameters


def pad(clips: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Sequences of any lengths as one zero-padded batch, and those lengths."""
    lengths = torch.tensor([len(clip) for clip in clips], device=clips[0].device)
    return pad_sequence(list(clips), batch_first=True), lengths


def unpad(batch: Tensor, lengths: Tensor) -> list[Tensor]:
    return [clip[:length] for clip, length in zip(batch, lengths.tolist(), strict=True)]


@torch.no_grad()
@inference_kernels()
def extract_features(encoder: nn.Module, waves: Sequence[Tensor]) -> list[Tensor]:
    """The tokens (P, D) of each wave (N,), which must be on the encoder's device."""
    features, lengths, *_ = encoder(*pad(waves))  # ESPnet's encoders return a third value
    return unpad(features.float(), lengths)


def encode_waves(
    encoder: Any, waves: Iterable[np.ndarray], device: str, arithmetic: AbstractContextManager[Any]
) -> Iterator[Tensor]:
    """The tokens of each wave. A CPU takes one clip at a time: batches would only leave its cache, and so not a bit of
    a clip's features depends on its neighbours."""
    budget = 0 if device == "cpu" else _GPU_BATCH_SECONDS * encoder.sample_rate
    batch = list[Tensor]()

    def extract(encoder: Any, waves: list[Tensor]) -> list[Tensor]:
        with arithmetic:
            return extract_features(encoder, waves)

    for wave in waves:
        batch.append(torch.from_numpy(wave).to(device))
        if (len(batch) + 1) * max(map(len, batch)) > budget:
            yield from extract(encoder, batch)
            batch = []
    yield from extract(encoder, batch) if batch else ()


class Extracted(AudioEncoder):
    """It is given features (B, P, size), and hands them on."""

    sample_rate = NO_AUDIO

    def __init__(self, size: int, bands: int = 1) -> None:
        super().__init__()
        self._size, self.bands = size, bands

    def output_size(self) -> int:
        return self._size

    def forward(self, wave: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if wave.ndim != 3:
            raise AacError("the encoder 'extracted' takes the features of a feats.scp, and no audio")
        if wave.size(2) != self._size:
            raise AacError(f"the matrices of feats.scp have {wave.size(2)} columns, and the model takes {self._size}")
        if (lengths % self.bands).any():
            raise AacError(f"the rows of a matrix of feats.scp are no multiple of bands ({self.bands}) in encoder_conf")
        return wave, lengths
