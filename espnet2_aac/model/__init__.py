"""The trained part of the system: downsampler, Conformer, embedding head, BART decoder and losses."""

from espnet2_aac.registry import Registry

# A postencoder is built as `Class(width, **conf)` and maps ((B, T, width), lengths) to the same.
POSTENCODERS = Registry("postencoder", {"conformer": "espnet2_aac.model.conformer:Conformer"})
DECODERS = Registry("decoder", {"bart": "espnet2_aac.model.bart:Bart"})
