"""Nucleus sampling, and the rules on which tokens may come next, which beam search shares."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from espnet2_aac.config.inference import BeamConf, SampleConf
from espnet2_aac.decode.hypothesis import TokenSequence
from espnet2_aac.devices import inference_kernels
from espnet2_aac.model.decoder import Stepper

_BLOCK = 64  # `top_k` splits the vocabulary into blocks of this many tokens


def ban_tokens(log_probs: Tensor, prefixes: Tensor, eos_id: int, conf: SampleConf | BeamConf) -> None:
    """Set `log_probs` (R, vocabulary) to −∞, in place, for the tokens that may not follow `prefixes` (R, t).

    Those are a token that would repeat an n-gram, EOS below `min_length`, and all but EOS at `max_length`.
    """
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


def top_k(log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` highest log-probabilities of each row and their tokens, as `torch.topk` does.

    A CPU is quicker in two steps, since the best tokens lie in the blocks with the highest maxima.
    """
    whole = log_probs.size(1) // _BLOCK * _BLOCK
    if not log_probs.is_cpu or whole < 4 * count * _BLOCK:
        return log_probs.topk(min(count, log_probs.size(1)))
    blocks = log_probs[:, :whole].unflatten(1, (-1, _BLOCK)).amax(dim=2).topk(count).indices
    rest = torch.arange(whole, log_probs.size(1)).expand(len(blocks), -1)
    tokens = torch.cat([(blocks[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(1), rest], dim=1)
    top, places = log_probs.gather(1, tokens).topk(count)
    return top, tokens.gather(1, places)


def nucleus(log_probs: Tensor, conf: SampleConf) -> tuple[Tensor, Tensor]:
    """Apply temperature, top-k and top-p, and return the tokens (R, k), likeliest first, with their probabilities."""
    top, tokens = top_k(log_probs, conf.top_k)
    probabilities = (top / conf.temperature).softmax(dim=1)
    before = probabilities.cumsum(dim=1) - probabilities  # so the token that crosses top_p stays
    probabilities = torch.where(before < conf.top_p, probabilities, 0)
    return tokens, probabilities / probabilities.sum(dim=1, keepdim=True)


@torch.no_grad()
@inference_kernels()
def sample(stepper: Stepper, conf: SampleConf, seeds: Sequence[int]) -> list[list[TokenSequence]]:
    """Draw `conf.candidates` captions for each clip by nucleus sampling, and return each clip's distinct ones.

    Samples that share a prefix are computed once, and finished ones not at all. The draws and the bookkeeping are on
    the CPU, which therefore waits for a GPU only once for each token.

    Args:
        stepper: A decoder's stepper that has not been advanced.
        conf: The settings of sampling.
        seeds: A random seed for each clip.
    """
    # All of a clip's random numbers are drawn first, so that its samples do not depend on its batch.
    shape = (conf.candidates, conf.max_length - 1)
    draws = torch.cat([torch.rand(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
    prefix_of = stepper.clips.repeat_interleave(conf.candidates)  # for each unfinished sample
    totals = torch.zeros(len(seeds))  # the log-probability of each prefix
    prefixes = torch.zeros(len(seeds), 0, dtype=torch.long)
    finished: list[list[TokenSequence]] = [[] for _ in seeds]

    for step in range(conf.max_length - 1):
        log_probs = stepper.log_probs()
        ban_tokens(log_probs, stepper.tokens, stepper.eos_id, conf)
        choices, probabilities = nucleus(log_probs, conf)
        in_one_copy = torch.stack([probabilities.cumsum(dim=1), log_probs.gather(1, choices), choices.float()])
        cumulative, log_probs, choices = in_one_copy.cpu()  # each (R, k)
        bounds = cumulative[prefix_of]
        ranks = (bounds < draws[:, step, None] * bounds[:, -1:]).sum(dim=1)

        # Samples with the same prefix and the same new token stay together on one branch.
        width = choices.size(1)
        branches, branch_of, counts = (prefix_of * width + ranks).unique(return_inverse=True, return_counts=True)
        parents, tokens = branches // width, choices.flatten()[branches].long()
        totals = totals[parents] + log_probs.flatten()[branches]
        prefixes = torch.cat([prefixes[parents], tokens[:, None]], dim=1)

        ended = tokens == stepper.eos_id
        done = (stepper.clips[parents[ended]], prefixes[ended], totals[ended], counts[ended])
        for clip, sequence, total, count in zip(*(part.tolist() for part in done), strict=True):
            finished[clip].append(TokenSequence(tuple(sequence), total / (step + 1), count))
        live = ~ended
        if not live.any():
            break
        stepper.extend(parents[live], tokens[live])
        totals, prefixes, draws = totals[live], prefixes[live], draws[live[branch_of]]
        prefix_of = (live.cumsum(dim=0) - 1)[branch_of[live[branch_of]]]
    return finished
