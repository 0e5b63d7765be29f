"""Where each augmentation acts: on the wave, on the spectrogram or on the encoder's tokens."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from torch import Tensor

from espnet2_aac.encoders.base import pad, unpad
from espnet2_aac.errors import AacError
from espnet2_aac.settings.training import TrainConfig
from espnet2_aac.train import AUGMENTATIONS

PLACES = ("wave", "spectrogram", "tokens")


@dataclass(frozen=True)
class Augmenter:
    """Each sees one clip at a time, so that padding plays no part."""

    functions: dict[str, list[Callable[..., Tensor]]]  # by place

    def waves(self, batch: Tensor, lengths: Tensor, sample_rate: int) -> tuple[Tensor, Tensor]:
        if not self.functions["wave"]:
            return batch, lengths
        return pad([self._apply("wave", wave, sample_rate) for wave in unpad(batch, lengths)])

    def spectrogram(self, spectrogram: Tensor) -> Tensor:
        return self._apply("spectrogram", spectrogram)

    def tokens(self, batch: Tensor, lengths: Tensor, bands: int) -> tuple[Tensor, Tensor]:
        if not self.functions["tokens"]:
            return batch, lengths
        grids = (clip.unflatten(0, (-1, bands)) for clip in unpad(batch, lengths))
        return pad([self._apply("tokens", grid).flatten(0, 1) for grid in grids])

    def _apply(self, place: str, x: Tensor, *arguments: int) -> Tensor:
        return reduce(lambda x, function: function(x, *arguments), self.functions[place], x)


def build_augmenter(config: TrainConfig, has_waves: bool, has_spectrograms: bool) -> Augmenter:
    """An augmentation acts at the first place that the run has, and for which it has a method."""
    offered = list(itertools.compress(PLACES, (has_waves, has_spectrograms, True)))
    functions: dict[str, list[Callable[..., Tensor]]] = {place: [] for place in PLACES}
    for name, conf in config.augmentation_confs.items():
        augmentation = AUGMENTATIONS.build(name, conf)
        own = [place for place in PLACES if hasattr(augmentation, place)]
        if not own:
            raise AacError(f"the augmentation {name!r} needs one of the methods {', '.join(PLACES)}")
        if (place := next((place for place in own if place in offered), None)) is None:
            way_out = "give --feats_type raw" if "wave" not in offered else "its encoder has no parameter 'augment'"
            if config.extracted:
                way_out = "feats_type: extracted reads no audio"
            raise AacError(f"the augmentation {name!r} acts on the {own[0]}, which this run does not see: {way_out}")
        functions[place].append(getattr(augmentation, place))
    return Augmenter(functions)
