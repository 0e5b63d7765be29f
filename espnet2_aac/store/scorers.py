"""The two pretrained models that reranking calls, as a stored model and the decoding settings name them."""

import logging
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from espnet2_aac.decode.rerank import NO_EMBEDDING_HEAD
from espnet2_aac.embedders import EMBEDDERS, Embedder, choose_embedder
from espnet2_aac.errors import AacError
from espnet2_aac.fileio.fingerprint import digest
from espnet2_aac.fluency import FluencyDetector, detector_path
from espnet2_aac.settings.inference import InferenceConfig
from espnet2_aac.store.card import EmbedderCard

logger = logging.getLogger(__name__)

_IN_USE: WeakValueDictionary[str, Any] = WeakValueDictionary()


def load_embedder(card: EmbedderCard | None, config: InferenceConfig, device: str) -> Embedder | None:
    """None where the settings need none. `card` is the embedder that the model was trained with."""
    if not config.uses_embedder:
        return None
    if card is None:
        raise AacError(NO_EMBEDDING_HEAD)
    if card.local_files and config.embedder is None:
        raise AacError(f"the model's embedder was a local folder ({card.conf}); give --embedder {card.name}=FOLDER")
    name, conf = (card.name, card.conf) if config.embedder is None else choose_embedder(config.embedder)
    if name == card.name:
        conf = card.conf | conf
    elif card.name == "instructor":
        logger.info("Reranking with no instruction. For a copy of INSTRUCTOR, give --embedder instructor=FOLDER")
    return _shared(lambda: EMBEDDERS.build(name, conf, device), name, conf, device)


def load_detector(config: InferenceConfig, device: str) -> FluencyDetector | None:
    if not config.uses_detector:
        return None
    try:
        name = config.fluency_detector
        return _shared(lambda: FluencyDetector(name, device), detector_path(name), device)
    except AacError as error:
        raise AacError(f"{error}; or do without: --no-fluency, or 'fluency: false' in a decoding config") from error


def _shared[T](load: Callable[[], T], *key: object) -> T:
    """The ablation reranks for three models at once, and one copy of INSTRUCTOR-XL takes 5 GB."""
    if (loaded := _IN_USE.get(digest(*key))) is None:
        _IN_USE[digest(*key)] = loaded = load()
    return loaded
