"""Moved to `pack.py` and `load.py`."""

from espnet2_aac.model_io.load import encoder_state, restore_encoder
from espnet2_aac.model_io.pack import describe_encoder, encoder_digest

__all__ = ["describe_encoder", "encoder_digest", "encoder_state", "restore_encoder"]
