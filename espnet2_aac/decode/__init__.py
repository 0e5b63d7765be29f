"""Nucleus sampling, beam search and hybrid reranking."""

from espnet2_aac.registry import Registry

SCORERS = Registry(
    "scorer",
    "scorers",
    "scorers_conf",
    {
        "decoder": "espnet2_aac.decode.scorers:DecoderScore",
        "encoder": "espnet2_aac.decode.scorers:EncoderScore",
        "consensus": "espnet2_aac.decode.scorers:ConsensusScore",
        "clap": "espnet2_aac.decode.clap:ClapScore",
    },
)
