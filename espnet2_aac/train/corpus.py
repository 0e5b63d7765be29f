"""What a loss term may know beyond its batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from espnet2_aac.embedders import Embedder
from espnet2_aac.store.tokenizer import CaptionTokenizer


@dataclass(frozen=True)
class Corpus:
    """A term's optional method `prepare` gets it once, before training."""

    references: Sequence[Sequence[str]]  # of each training clip
    tokenizer: CaptionTokenizer
    device: str  # that the model will be on
    load_embedder: Callable[[str], Embedder] | None  # onto a device; None if the config has no embedder
    embeddings: Mapping[str, np.ndarray]  # of each normalised training and validation caption
