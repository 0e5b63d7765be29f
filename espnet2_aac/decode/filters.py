"""Which tokens may come next, and with what probability they are sampled."""

import math

import torch
from torch import Tensor

from espnet2_aac.settings.inference import BeamConf, SampleConf

_BLOCK = 64  # tokens


def ban_tokens(log_probs: Tensor, prefixes: Tensor, eos_id: int, conf: SampleConf | BeamConf) -> None:
    """Set `log_probs` (R, vocabulary) to −∞, in place, for the tokens that may not follow `prefixes` (R, t)."""
    length, n = prefixes.size(1), conf.no_repeat_ngram
    if length == conf.max_length - 1:
        log_probs[:, :eos_id] = log_probs[:, eos_id + 1 :] = -math.inf
        return
    if 0 < n <= length:
        ngrams = prefixes.unfold(1, n, 1)
        repeats = (ngrams[..., :-1] == prefixes[:, None, length - n + 1 :]).all(dim=2)
        log_probs.scatter_add_(1, ngrams[..., -1], torch.where(repeats, -math.inf, 0.0))
    if length < conf.min_length:
        log_probs[:, eos_id] = -math.inf


def likeliest(log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, which on a CPU is quicker in two steps: the best tokens lie in the blocks with the highest maxima."""
    whole = log_probs.size(1) // _BLOCK * _BLOCK
    if not log_probs.is_cpu or whole < 4 * count * _BLOCK:
        return log_probs.topk(min(count, log_probs.size(1)))
    blocks = log_probs[:, :whole].unflatten(1, (-1, _BLOCK)).amax(dim=2).topk(count).indices
    rest = torch.arange(whole, log_probs.size(1)).expand(len(blocks), -1)
    tokens = torch.cat([(blocks[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(1), rest], dim=1)
    top, places = log_probs.gather(1, tokens).topk(count)
    return top, tokens.gather(1, places)


def nucleus(log_probs: Tensor, conf: SampleConf) -> tuple[Tensor, Tensor]:
    """Temperature, top-k and top-p. Returns tokens (R, k), likeliest first, and their probabilities."""
    top, tokens = likeliest(log_probs, conf.top_k)
    probabilities = (top / conf.temperature).softmax(dim=1)
    before = probabilities.cumsum(dim=1) - probabilities  # so the token that crosses top_p stays
    probabilities = torch.where(before < conf.top_p, probabilities, 0)
    return tokens, probabilities / probabilities.sum(dim=1, keepdim=True)
