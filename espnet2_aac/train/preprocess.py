"""From examples to the tensors of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from espnet2_aac.encoders.base import pad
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
    speech, speech_lengths = pad([torch.from_numpy(data["speech"]) for _, data in items])
    texts = [torch.tensor(text) for _, data in items for text in data["text"]]
    batch: dict[str, Any] = {
        "speech": speech,
        "speech_lengths": speech_lengths,
        "text": pad_sequence(texts, batch_first=True, padding_value=pad_id),
        "text_lengths": torch.tensor([len(text) for text in texts]),
        "text_clip": torch.tensor([clip for clip, (_, data) in enumerate(items) for _ in data["text"]]),
        "references": [data["references"] for _, data in items],
    }
    if items[0][1].get("start") is not None:
        batch["starts"] = torch.tensor([data["start"] for _, data in items for _ in data["text"]])
    if "embedding" in items[0][1]:
        batch["embedding"] = torch.from_numpy(np.stack([data["embedding"] for _, data in items]))
    return [uid for uid, _ in items], batch
