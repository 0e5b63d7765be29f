"""Mix-up captions joined by a rule, for when there is no LLM."""

import itertools

from espnet2_aac.mixup.directory import Mixup
from espnet2_aac.mixup.pairs import Pairs
from espnet2_aac.text import normalize_caption

_CONJUNCTIONS = ("while", "and", "as")


def join_by_rule(pairs: Pairs, count: int) -> list[Mixup]:
    return [
        Mixup(pair.id, f" {conjunction} ".join(map(normalize_caption, pair.captions)), pair.clips)
        for pair, conjunction in zip(itertools.islice(pairs, count), itertools.cycle(_CONJUNCTIONS))
    ]
