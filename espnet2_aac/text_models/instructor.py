"""The INSTRUCTOR caption embedder (Su et al., 2023), which the paper uses."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from espnet2_aac.text_models.embedders import SentenceEmbedder, load_sentence_model

with warnings.catch_warnings(action="ignore"):  # it imports from paths that have since moved
    from InstructorEmbedding.instructor import INSTRUCTOR_Pooling, INSTRUCTOR_Transformer

# Tokens in a batch. On a CPU, INSTRUCTOR-XL's activations then stay below the 32 MB from which glibc maps fresh pages
# for each tensor.
_CPU_TOKENS, _GPU_TOKENS = 256, 4096


class _InstructedEncoder:
    """Runs T5 with InstructorEmbedding's tokenising and masking. Its own class no longer builds."""

    tokenize = INSTRUCTOR_Transformer.tokenize
    forward = INSTRUCTOR_Transformer.forward
    do_lower_case = False
    max_seq_length = 512

    def __init__(self, transformer: Any) -> None:
        self.auto_model, self.tokenizer = transformer.auto_model, transformer.tokenizer


class Instructor:
    """Embeds captions with INSTRUCTOR: T5 reads the `instruction` and the caption, and only the caption is pooled."""

    assets = staticmethod(SentenceEmbedder.assets)

    def __init__(
        self, device: str, model: str = "hkunlp/instructor-xl", instruction: str = "Represent the audio caption: "
    ) -> None:
        transformer, _, *self._dense_and_norm = load_sentence_model(model, device)
        self._encoder = _InstructedEncoder(transformer)
        make_relus_in_place(transformer)
        self._pooling = INSTRUCTOR_Pooling(transformer.auto_model.config.hidden_size, pooling_mode="mean")
        self._device, self._instruction = device, instruction
        self._batch_tokens = _CPU_TOKENS if device == "cpu" else _GPU_TOKENS

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Embed N captions as an array (N, E), in batches of similar length."""
        tokens = self._encoder.tokenizer([self._instruction + text for text in texts])["input_ids"]
        lengths, by_length = torch.tensor(list(map(len, tokens))).sort(stable=True)
        embeddings = []
        for batch in by_length.split(_batch_sizes(lengths.tolist(), self._batch_tokens)):
            features = self._encoder.tokenize([[self._instruction, texts[index]] for index in batch])
            features = self._encoder.forward({key: value.to(self._device) for key, value in features.items()})
            for module in (self._pooling, *self._dense_and_norm):
                features = module(features)
            embeddings.append(features["sentence_embedding"].float().cpu())
        return torch.cat(embeddings)[by_length.argsort()].numpy()


def make_relus_in_place(t5: torch.nn.Module) -> None:
    """Make T5's ReLUs overwrite their input to save memory. In INSTRUCTOR-XL it is 16 times as wide as the model."""
    for module in t5.modules():
        if isinstance(module, torch.nn.ReLU):
            module.inplace = True


def _batch_sizes(rising_lengths: Sequence[int], most_tokens: int) -> list[int]:
    """Split texts that are sorted by length into batches of at most `most_tokens` padded tokens. Return the sizes."""
    sizes: list[int] = []
    for length in rising_lengths:
        if sizes and (sizes[-1] + 1) * length <= most_tokens:
            sizes[-1] += 1
        else:
            sizes.append(1)
    return sizes
