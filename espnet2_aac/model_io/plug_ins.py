"""The plug-ins that a model names, and the packages that they come from."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from espnet2_aac.config.model import Architecture, streams_of
from espnet2_aac.decode import SCORERS
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError
from espnet2_aac.model import DECODERS, FUSIONS, POSTENCODERS
from espnet2_aac.model_io.card import EncoderCard, ModelCard
from espnet2_aac.registry import MissingPlugIn, Registry
from espnet2_aac.text_models import EMBEDDERS

type Allowed = bool | Collection[str]  # every `module:Class` name in the model, or only these
type Named = tuple[Registry, str]


def plug_ins(card: ModelCard) -> list[Named]:
    weights = card.inference.get("rerank_conf")
    rerankers = [
        *([(EMBEDDERS, card.embedder.name)] if card.embedder else []),
        *((SCORERS, name) for name in (weights if isinstance(weights, dict) else ())),
    ]
    return encoder_plug_ins(card.encoder) + model_plug_ins(card.architecture) + _not_built_in(rerankers)


def encoder_plug_ins(card: EncoderCard) -> list[Named]:
    return _not_built_in([(ENCODERS, stream.encoder) for stream in streams_of(card.name, card.conf)])


def model_plug_ins(architecture: Architecture) -> list[Named]:
    fusion = [(FUSIONS, architecture.fusion.name)] if architecture.fusion else []
    return _not_built_in([*fusion, (POSTENCODERS, architecture.postencoder), (DECODERS, architecture.decoder)])


def _not_built_in(named: list[Named]) -> list[Named]:
    return [(registry, name) for registry, name in named if name.lower() not in registry.built_in]


def packages(card: ModelCard) -> dict[str, str]:
    """By plug-in, for those that are installed here or that the card knows."""
    return card.packages | {name: own for registry, name in plug_ins(card) if (own := registry.package(name))}


def require_trusted(card: ModelCard, where: object, allow_import: Allowed) -> None:
    """Refuse a name that would import code of the file's choosing."""
    if allow_import is True:
        return
    for registry, name in plug_ins(card):
        if ":" in name and name not in (allow_import or ()) and name not in registry.table().values():
            raise AacError(
                f"{where}: the model's {registry.kind} is {name!r}, neither a built-in nor an installed entry point. "
                f"{_advice([card], name)}. If you have, and trust the model, allow that import with --allow-import "
                "(allow_import=True)"
            )


@contextmanager
def naming_packages(cards: Sequence[ModelCard]) -> Iterator[None]:
    """Around the building of a part. One that is never used, as beam search uses no embedder, need not be there."""
    try:
        yield
    except MissingPlugIn as error:
        if not any(name == error.name for card in cards for _, name in plug_ins(card)):
            raise
        raise AacError(f"{error}. {_advice(cards, error.name)}") from error


def _advice(cards: Sequence[ModelCard], name: str) -> str:
    known = (card.packages.get(name, "") for card in cards)
    if package := next((own for own in known if re.fullmatch(r"[\w.-]{1,100}", own)), None):
        return f"Install the package {package}"
    return f"Install the package that has {name.partition(':')[0]!r}"
