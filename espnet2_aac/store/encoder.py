"""An audio encoder as a card and weights, from which it is rebuilt without its original files."""

import hashlib

import torch
from torch import nn

from espnet2_aac.config import Conf
from espnet2_aac.encoders.base import AudioEncoder, build_encoder, extract_features, portable_conf
from espnet2_aac.fileio.fingerprint import digest
from espnet2_aac.fileio.weights import State, load_strictly
from espnet2_aac.store.card import EncoderCard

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
        digest=encoder_digest(name, conf, encoder),
    )


def encoder_digest(name: str, conf: Conf, encoder: nn.Module) -> str:
    weights = hashlib.sha256()
    for _, tensor in sorted(encoder.state_dict().items()):
        weights.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest(name, conf, weights.hexdigest())


def restore_encoder(card: EncoderCard, state: State, where: object) -> AudioEncoder:
    encoder = build_encoder(card.name, card.conf)
    load_strictly(encoder, state, where)
    return encoder
