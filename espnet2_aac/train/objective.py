"""The loss that is minimised: a weighted sum of named terms."""

from collections.abc import Callable

from torch import Tensor, nn

from espnet2_aac.errors import AacError
from espnet2_aac.model import LOSSES
from espnet2_aac.model.losses import Forward
from espnet2_aac.settings.training import TrainConfig
from espnet2_aac.train.corpus import Corpus


class Objective(nn.Module):
    """A term that is a module is a submodule, so its parameters are trained and kept in checkpoints."""

    def __init__(self, config: TrainConfig) -> None:
        super().__init__()
        self._terms = [(term, LOSSES.build(term.name, term.conf)) for term in config.loss_terms]
        for term, compute in self._terms:
            if isinstance(compute, nn.Module):
                self.add_module(term.statistic, compute)

    def prepare(self, corpus: Callable[[], Corpus]) -> None:
        """The corpus is only read if a term asks for it."""
        for _, compute in self._terms:
            if hasattr(compute, "prepare"):
                compute.prepare(corpus())

    def forward(self, forward: Forward) -> dict[str, Tensor]:
        """Each term before its weight, and their sum as `loss`."""
        values, total = {}, forward.logits.new_zeros(()).float()
        for term, compute in self._terms:
            value = values[term.statistic] = compute(forward)
            if not isinstance(value, Tensor) or value.ndim:
                raise AacError(f"the loss term {term.name!r} must return a tensor of one number, with no dimension")
            total = total + term.weight * value
        return {"loss": total, **values}
