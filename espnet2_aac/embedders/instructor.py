"""INSTRUCTOR (Su et al., 2023): T5 reads an instruction and the caption, and only the caption is pooled."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from espnet2_aac.embedders.sentence import SentenceEmbedder, load_sentence_model

with warnings.catch_warnings(action="ignore"):  # it imports from paths that have since moved
    from InstructorEmbedding.instructor import INSTRUCTOR_Pooling, INSTRUCTOR_Transformer

_BATCH_SIZE = 32


class _InstructedEncoder:
    """InstructorEmbedding's tokenising and masking. Its own constructor fails on current libraries."""

    tokenize = INSTRUCTOR_Transformer.tokenize
    forward = INSTRUCTOR_Transformer.forward
    do_lower_case = False
    max_seq_length = 512

    def __init__(self, transformer: Any) -> None:
        self.auto_model, self.tokenizer = transformer.auto_model, transformer.tokenizer


class Instructor:
    assets = staticmethod(SentenceEmbedder.assets)

    def __init__(
        self, device: str, model: str = "hkunlp/instructor-xl", instruction: str = "Represent the audio caption: "
    ) -> None:
        transformer, _, *self._dense_and_norm = load_sentence_model(model, device)
        self._encoder = _InstructedEncoder(transformer)
        self._pooling = INSTRUCTOR_Pooling(transformer.auto_model.config.hidden_size, pooling_mode="mean")
        self._device, self._instruction = device, instruction

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        by_length = torch.tensor([len(text) for text in texts]).argsort(stable=True)
        embeddings = []
        for batch in by_length.split(_BATCH_SIZE):
            features = self._encoder.tokenize([[self._instruction, texts[index]] for index in batch])
            features = self._encoder.forward({key: value.to(self._device) for key, value in features.items()})
            for module in (self._pooling, *self._dense_and_norm):
                features = module(features)
            embeddings.append(features["sentence_embedding"].float().cpu())
        return torch.cat(embeddings)[by_length.argsort()].numpy()
