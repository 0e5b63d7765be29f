"""A loss term for espnet2_aac: it penalises a next-token distribution whose entropy is below a floor."""

from torch import Tensor

from espnet2_aac import Forward


class ConfidencePenalty:
    def __init__(self, least_entropy: float = 1.0) -> None:
        self.least_entropy = least_entropy  # in nats

    def __call__(self, forward: Forward) -> Tensor:
        log_probs = forward.logits.float().log_softmax(dim=1)
        entropy = -(log_probs.exp() * log_probs).sum(dim=1)
        return (self.least_entropy - entropy).relu().mean()
