"""The plug-ins that a model names, and the packages that they come from."""

import re
from collections.abc import Collection

from espnet2_aac.decode import SCORERS
from espnet2_aac.embedders import EMBEDDERS
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError
from espnet2_aac.model import DECODERS, FUSIONS, POSTENCODERS
from espnet2_aac.registry import Registry
from espnet2_aac.settings.model import streams_of
from espnet2_aac.store.card import ModelCard

type Allowed = bool | Collection[str]  # every `module:Class` name in the model, or only these


def plug_ins(card: ModelCard) -> list[tuple[Registry, str]]:
    architecture, weights = card.architecture, card.inference.get("rerank_conf")
    named = [
        *((ENCODERS, stream.encoder) for stream in streams_of(card.encoder.name, card.encoder.conf)),
        *([(FUSIONS, architecture.fusion.name)] if architecture.fusion else []),
        (POSTENCODERS, architecture.postencoder),
        (DECODERS, architecture.decoder),
        *([(EMBEDDERS, card.embedder.name)] if card.embedder else []),
        *((SCORERS, name) for name in (weights if isinstance(weights, dict) else ())),
    ]
    return [(registry, name) for registry, name in named if name.lower() not in registry.built_in]


def packages(card: ModelCard) -> dict[str, str]:
    """By plug-in, for those that are installed here or that the card knows."""
    return card.packages | {name: own for registry, name in plug_ins(card) if (own := registry.package(name))}


def require_trusted(card: ModelCard, where: object, allow_import: Allowed) -> None:
    """Refuse a name that would import code of the file's choosing, and say where a missing plug-in comes from."""
    for registry, name in plug_ins(card):
        package = card.packages.get(name, "")
        source = f"the package {package}" if re.fullmatch(r"[\w.-]{1,100}", package) else None
        needs = f"{where}: the model's {registry.kind} is {name!r}"
        if ":" not in name:
            if source and name not in registry.table():
                raise AacError(f"{needs}. Install {source}, which it comes from")
            continue
        source = source or f"the package that has the module {name.partition(':')[0]!r}"
        if allow_import is not True and name not in (allow_import or ()) and name not in registry.table().values():
            raise AacError(
                f"{needs}, neither a built-in nor an installed entry point. Install {source}. If you have, and trust "
                "the model, allow that import with --allow-import (allow_import=True)"
            )
        try:
            registry.get_class(name)
        except AacError as error:
            raise AacError(f"{where}: {error}. Install {source}") from error
