"""What the members of an ensemble must have in common."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from espnet2_aac.config import Conf
from espnet2_aac.errors import AacError, listing
from espnet2_aac.fileio.formats import parse_json
from espnet2_aac.store.card import ModelCard

logger = logging.getLogger(__name__)

MAX_MEMBERS = 32
_TOKEN_PARTS = ("model", "added_tokens")  # of a tokenizer.json: those that say what an id stands for


@dataclass(frozen=True)
class Member:
    name: str  # as the user gave it
    card: ModelCard
    tokenizer: str | bytes  # its tokenizer.json


def member_names(source: object, count: int) -> list[str]:
    return [str(source)] if count == 1 else [f"{source} (member {number + 1})" for number in range(count)]


def require_fit(members: Sequence[Member]) -> None:
    """Probabilities can be averaged only over the same tokens."""
    if not 0 < len(members) <= MAX_MEMBERS:
        raise AacError(f"an ensemble has from 1 to {MAX_MEMBERS} models, not {len(members)}")
    first, *others = members
    for other in others:
        ours, theirs = (member.card.architecture.vocabulary for member in (first, other))
        if ours.size != theirs.size:
            cause = f"they have {ours.size:,} and {theirs.size:,} tokens"
        elif ours != theirs:
            cause = "their end or padding tokens differ"
        elif first.tokenizer != other.tokenizer and _tokens(first) != _tokens(other):
            cause = "the same ids stand for different tokens"
        else:
            continue
        raise AacError(
            f"{first.name} and {other.name} cannot be in one ensemble, whose members must share a tokenizer: {cause}. "
            "Train them with the same tokenizer, and on the same sets if it is learned"
        )


def agreed_settings(cards: Sequence[ModelCard], ignored: Collection[str]) -> Conf:
    """The decoding settings in which all packed members agree, so that their order changes nothing."""
    packed = [card.inference for card in cards if card.inference]
    keys = {key for conf in packed for key in conf if key not in ignored}
    differing = {key for key in keys if any(conf.get(key) != packed[0].get(key) for conf in packed)}
    if differing & {"rerank_conf", "scorers_conf"}:  # a scorer's settings go with its weight
        differing |= keys & {"rerank_conf", "scorers_conf"}
    if differing:
        logger.warning("The members were packed with different %s, so the paper's apply", listing(sorted(differing)))
    return {key: packed[0][key] for key in sorted(keys - differing) if key in packed[0]}


def _tokens(member: Member) -> list[object]:
    definition = parse_json(member.tokenizer, member.name)
    return [definition.get(part) for part in _TOKEN_PARTS]
