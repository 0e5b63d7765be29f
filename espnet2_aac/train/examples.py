"""Checks that the sets which get a start token are trained on."""

from collections.abc import Collection, Sequence

from espnet2_aac.config.training import TrainConfig


def check_own_start(names: Collection[str], sets: Sequence[str]) -> None:
    """Raise an `AacError` unless each of `names` is one of the training `sets`."""
    TrainConfig(own_start_token=list(names)).check_set_names(sets)
