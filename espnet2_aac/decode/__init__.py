"""Finds captions with a trained model: nucleus sampling, beam search and reranking."""

from espnet2_aac.registry import Registry

SCORERS = Registry(
    "scorer",
    "scorers",
    "scorers_conf",
    {
        "decoder": "espnet2_aac.decode.rerank:DecoderScore",
        "encoder": "espnet2_aac.decode.rerank:EncoderScore",
        "consensus": "espnet2_aac.decode.rerank:ConsensusScore",
        "clap": "espnet2_aac.decode.clap:ClapScore",
    },
)
