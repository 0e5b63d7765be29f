"""The two pretrained models that reranking calls, as a stored model and the decoding settings name them."""

from espnet2_aac.decode.rerank import NO_EMBEDDING_HEAD
from espnet2_aac.embedders import EMBEDDERS, Embedder, choose_embedder
from espnet2_aac.errors import AacError
from espnet2_aac.fluency import FluencyDetector
from espnet2_aac.settings import InferenceConfig
from espnet2_aac.store.card import EmbedderCard


def load_embedder(card: EmbedderCard | None, config: InferenceConfig, device: str) -> Embedder | None:
    """None where the settings need none. `card` is the embedder that the model was trained with."""
    if not config.uses_embedder:
        return None
    if card is None:
        raise AacError(NO_EMBEDDING_HEAD)
    if config.embedder is not None:
        name, conf = choose_embedder(config.embedder)
        # A folder that stands in for INSTRUCTOR's own must be read with the instruction too.
        if card.local_files and "model" in conf and "model" in card.conf:
            name, conf = card.name, card.conf | conf
        return EMBEDDERS.build(name, conf, device)
    if card.local_files:
        raise AacError(f"the model's embedder was a local folder ({card.name} {card.conf}); name it with --embedder")
    return EMBEDDERS.build(card.name, card.conf, device)


def load_detector(config: InferenceConfig, device: str) -> FluencyDetector | None:
    if not config.uses_detector:
        return None
    try:
        return FluencyDetector(config.fluency_detector, device)
    except AacError as error:
        raise AacError(f"{error}; or do without: --no-fluency, or 'fluency: false' in a decoding config") from error
