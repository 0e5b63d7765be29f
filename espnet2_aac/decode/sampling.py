"""Nucleus sampling. Samples that share a prefix are computed once, and finished ones not at all."""

from collections.abc import Sequence

import torch

from espnet2_aac.decode.filters import ban_tokens, nucleus
from espnet2_aac.decode.hypothesis import TokenSequence
from espnet2_aac.model.stepper import Stepper
from espnet2_aac.settings.inference import SampleConf


@torch.no_grad()
def sample(stepper: Stepper, conf: SampleConf, seeds: Sequence[int]) -> list[list[TokenSequence]]:
    """For each clip, the distinct sequences among `conf.candidates` samples.

    The draws and the bookkeeping are on the CPU, which so waits for a GPU only once a token.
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
        likeliest = torch.stack([probabilities.cumsum(dim=1), log_probs.gather(1, choices), choices.float()]).cpu()
        bounds = likeliest[0, prefix_of]
        ranks = (bounds < draws[:, step, None] * bounds[:, -1:]).sum(dim=1)

        # Samples with the same prefix and the same new token stay together on one branch.
        width = choices.size(1)
        branches, branch_of, counts = (prefix_of * width + ranks).unique(return_inverse=True, return_counts=True)
        parents, tokens = branches // width, likeliest[2].flatten()[branches].long()
        totals = totals[parents] + likeliest[1].flatten()[branches]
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
