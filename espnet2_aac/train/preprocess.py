"""From examples to the tensors of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from espnet2_aac.store.tokenizer import CaptionTokenizer
from espnet2_aac.text import normalize_caption

type Item = tuple[str, dict[str, Any]]
type Batch = tuple[list[str], dict[str, Any]]


def preprocess(
    tokenizer: CaptionTokenizer, embeddings: Mapping[str, np.ndarray] | None, _uid: str, data: dict[str, Any]
) -> dict[str, Any]:
    """Captions become tokens. The InfoNCE target is the embedding of the first, the drawn one in training."""
    processed = {"speech": data["speech"], "text": [tokenizer.encode(caption) for caption in data["text"]]}
    processed |= {"references": data["references"], "start": data["start"]}
    if embeddings is not None:
        processed["embedding"] = embeddings[normalize_caption(data["text"][0])]
    return processed


def collate(pad_id: int, items: Sequence[Item]) -> Batch:
    """`text` (C, L) holds every caption of the batch, and `text_clip` (C,) the clip of each."""
    speech, speech_lengths = _pad([data["speech"] for _, data in items], 0)
    text, text_lengths = _pad([np.array(text, np.int64) for _, data in items for text in data["text"]], pad_id)
    batch: dict[str, Any] = {
        "speech": speech,
        "speech_lengths": speech_lengths,
        "text": text,
        "text_lengths": text_lengths,
        "text_clip": torch.tensor([clip for clip, (_, data) in enumerate(items) for _ in data["text"]]),
        "references": [data["references"] for _, data in items],
    }
    if items[0][1].get("start") is not None:
        batch["starts"] = torch.tensor([data["start"] for _, data in items for _ in data["text"]])
    if "embedding" in items[0][1]:
        batch["embedding"] = torch.from_numpy(np.stack([data["embedding"] for _, data in items]))
    return [uid for uid, _ in items], batch


def _pad(rows: Sequence[np.ndarray], value: int) -> tuple[Tensor, Tensor]:
    """In NumPy: PyTorch would give each of the loader's threads an OpenMP team. With more threads than cores, the
    trainer's own team sleeps between operators, and a second core gains nothing."""
    lengths = list(map(len, rows))
    padded = np.full((len(rows), max(lengths), *rows[0].shape[1:]), value, rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded), torch.tensor(lengths)
