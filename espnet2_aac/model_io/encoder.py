"""An audio encoder as a card and weights, from which it is rebuilt without its original files."""

import hashlib

import torch

from espnet2_aac.cache.keys import digest
from espnet2_aac.config import Conf
from espnet2_aac.encoders.base import AudioEncoder, build_encoder, extract_features, portable_conf
from espnet2_aac.errors import AacError
from espnet2_aac.model_io.card import EncoderCard
from espnet2_aac.model_io.plug_ins import encoder_plug_ins
from espnet2_aac.pretrained.weights import State, blank_unless, load_strictly, state_from_bytes

_PROBE_SECONDS = 10


def describe_encoder(name: str, conf: Conf, encoder: AudioEncoder) -> EncoderCard:
    conf = portable_conf(encoder, conf)
    bands = getattr(encoder, "bands", 1)
    tokens = len(extract_features(encoder, [torch.zeros(_PROBE_SECONDS * encoder.sample_rate)])[0])
    return EncoderCard(
        name=name,
        conf=conf,
        sample_rate=encoder.sample_rate,
        bands=bands,
        output_size=encoder.output_size(),
        tokens_per_second=(tokens + bands) / _PROBE_SECONDS,
        parameters=sum(parameter.numel() for parameter in encoder.parameters()),
        digest=encoder_digest(name, conf, encoder.state_dict()),
    )


def encoder_digest(name: str, conf: Conf, state: State) -> str:
    weights = hashlib.sha256()
    for _, tensor in sorted(state.items()):
        weights.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest(name, conf, weights.hexdigest())


def encoder_state(card: EncoderCard, data: bytes, where: object) -> State:
    """The weights in `data`, if they and the card's settings are those that the card's digest was made of."""
    state = state_from_bytes(data, where)
    if encoder_digest(card.name, card.conf, state) != card.digest:
        raise AacError(f"{where}: damaged: the encoder's weights or settings have changed since they were written")
    return state


def restore_encoder(card: EncoderCard, state: State, where: object) -> AudioEncoder:
    with blank_unless(encoder_plug_ins(card)):
        encoder = build_encoder(card.name, card.conf)
    load_strictly(encoder, state, where)
    if (card.sample_rate, card.bands) != (encoder.sample_rate, getattr(encoder, "bands", 1)):
        raise AacError(f"{where}: its card's sample_rate or bands are not those of its encoder")
    return encoder
