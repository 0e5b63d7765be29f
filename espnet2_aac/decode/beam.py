"""Beam search with early stopping, giving the tokens that transformers' `generate` gives."""

import math

import torch

from espnet2_aac.config.inference import BeamConf
from espnet2_aac.decode.hypothesis import TokenSequence
from espnet2_aac.decode.sampling import ban_tokens, top_k
from espnet2_aac.devices import inference_kernels
from espnet2_aac.model.decoder import Stepper


@torch.no_grad()
@inference_kernels()
def beam_search(stepper: Stepper, conf: BeamConf) -> list[list[TokenSequence]]:
    """Run beam search on a stepper that has not been advanced. Return each clip's finished beams, best first."""
    totals = torch.zeros(len(stepper.clips))
    finished: list[list[tuple[float, TokenSequence]]] = [[] for _ in stepper.clips]

    for length in range(1, conf.max_length):
        log_probs = stepper.log_probs()
        ban_tokens(log_probs, stepper.tokens, stepper.eos_id, conf)
        top, choices = top_k(log_probs, 2 * conf.beams)
        # For each clip: (total log-probability, row of the prefix, next token).
        extensions: list[list[tuple[float, int, int]]] = [[] for _ in finished]
        rows = zip(stepper.clips.tolist(), (totals[:, None] + top.cpu()).tolist(), choices.tolist(), strict=True)
        for row, (clip, sums, tokens) in enumerate(rows):
            extensions[clip] += [(s, row, t) for s, t in zip(sums, tokens, strict=True) if s > -math.inf]

        live = []
        for done, ranked in zip(finished, extensions, strict=True):
            ranked.sort(key=lambda extension: -extension[0])
            for total, row, token in ranked[: conf.beams]:
                if token == stepper.eos_id:
                    sequence = TokenSequence((*stepper.tokens[row, 1:].tolist(), token), total / length)
                    # `generate` gives a forced EOS the probability 1.
                    counted = float(totals[row]) if length == conf.max_length - 1 else total
                    done.append((counted / length**conf.length_penalty, sequence))
            if len(done) < conf.beams:
                live += [extension for extension in ranked if extension[2] != stepper.eos_id][: conf.beams]
        if not live:
            break
        totals, parents, next_tokens = (torch.tensor(part) for part in zip(*live, strict=True))
        stepper.extend(parents, next_tokens)
    return [[sequence for _, sequence in sorted(done, key=lambda d: -d[0])[: conf.beams]] for done in finished]
