"""Any sentence-transformers model, with no instruction."""

from collections.abc import Sequence

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from espnet2_aac.errors import AacError, first_line
from espnet2_aac.fileio.hub import fetch


def load_sentence_model(source: str, device: str) -> SentenceTransformer:
    folder = fetch(source)
    # Without this file sentence-transformers would make up a pooling of its own.
    if not (folder / "modules.json").is_file():
        raise AacError(f"{source}: not a sentence-transformers model: it has no modules.json")
    try:
        model = SentenceTransformer(str(folder), device=device, model_kwargs={"dtype": torch.float32})
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each of its modules and weight formats has errors of its own
        raise AacError(f"{source}: the model cannot be loaded ({first_line(error)})") from error
    return model.eval()


class SentenceEmbedder:
    def __init__(self, device: str, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
        self._model = load_sentence_model(model, device)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        return self._model.encode(list(texts), prompt="", batch_size=64, show_progress_bar=False)
