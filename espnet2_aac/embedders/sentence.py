"""Any sentence-transformers model, with no instruction."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from espnet2_aac.config import Conf
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.fileio import hub_layouts
from espnet2_aac.fileio.assets import Asset
from espnet2_aac.fileio.formats import parse_json
from espnet2_aac.fileio.hub import fetch, hub_asset
from espnet2_aac.fileio.hub_tokenizer import require_vocabulary


def load_sentence_model(source: str, device: str) -> SentenceTransformer:
    folder = fetch(source, hub_layouts.sentence_model)
    # Without this file sentence-transformers would make up a pooling of its own.
    if not (modules := folder / "modules.json").is_file():
        raise AacError(f"{source}: not a sentence-transformers model: it has no modules.json")
    try:
        kinds = set(map(hub_layouts.module_kind, parse_json(modules.read_bytes(), modules)))
        # Only the library knows the files of its rarer modules, so it gets such a model's name.
        name = str(folder) if kinds <= set(hub_layouts.SENTENCE_MODULES) else os.path.expanduser(source)
        model = SentenceTransformer(name, device=device, model_kwargs={"dtype": torch.float32})
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each of its modules and weight formats has errors of its own
        raise AacError(f"{source}: the model cannot be loaded ({first_line(error)})") from error
    if "Transformer" in kinds:
        require_vocabulary(model.tokenizer, source)
    return model.eval()


class SentenceEmbedder:
    def __init__(self, device: str, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
        self._model = load_sentence_model(model, device)
        self._batch_size = 16 if device == "cpu" else 64  # on a CPU, larger ones leave the cache

    @staticmethod
    def assets(conf: Conf) -> list[Asset]:
        return [hub_asset(conf["model"], hub_layouts.sentence_model)]

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        return self._model.encode(list(texts), prompt="", batch_size=self._batch_size, show_progress_bar=False)
