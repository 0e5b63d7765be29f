"""Audio encoders, which turn waveforms into tokens. `base.py` says what an encoder must do."""

from espnet2_aac.registry import Registry

ENCODERS = Registry(
    "encoder",
    "encoders",
    "encoder_conf",
    {
        "beats": "espnet2_aac.encoders.beats:Beats",
        "cnn14": "espnet2_aac.encoders.cnn14:Cnn14",
        "extracted": "espnet2_aac.encoders.base:Extracted",
        "streams": "espnet2_aac.encoders.streams:Streams",
        "transformers": "espnet2_aac.encoders.huggingface:TransformersEncoder",
    },
)
