"""The damage that chasing a metric does to captions: they break off, and they fill up with stock phrases."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.metrics.statistics import Metric, mean_metric

type Phrase = tuple[str, str, str]

# English words that cannot end a sentence. Those that can, as in "passes by" or "goes off", are left out.
_OPEN_END = re.compile(
    r"(^| )(a|an|the|its|their|his|and|or|but|as|while|when|then|that|which|is|are|was|were|being"
    r"|of|to|with|at|from|for|into|onto|against|during|in|on)$"
)
_CLOSED_END = re.compile(r"\b(a while|(and|turn\w*|switch\w*|go|goes|going|com\w+|kick\w*)( it)? (in|on))$")


def dangles(caption: str) -> bool:
    text = normalize_caption(caption)
    return bool(_OPEN_END.search(text)) and not _CLOSED_END.search(text)


def phrases(caption: str) -> list[Phrase]:
    """Its distinct 3-grams."""
    words = normalize_caption(caption).split()
    return list(dict.fromkeys(zip(words, words[1:], words[2:], strict=False)))


def phrase_shares(captions: Iterable[str]) -> dict[Phrase, float]:
    """The share of the captions that holds each 3-gram."""
    found = list(map(phrases, captions))
    return {phrase: count / len(found) for phrase, count in Counter(p for own in found for p in own).items()}


def top_phrase_metric(captions: Sequence[str]) -> Metric:
    """The share of the captions that holds the most common 3-gram. A resample is measured by the same one."""
    holders = defaultdict(list)
    for clip, caption in enumerate(captions):
        for phrase in phrases(caption):
            holders[phrase].append(clip)
    holds = np.zeros(len(captions))
    holds[max(holders.values(), key=len, default=[])] = 1
    return mean_metric(holds)
