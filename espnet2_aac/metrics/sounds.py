"""For corpora of known sounds: which of them a caption names."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.data.datadir import read_mapping
from espnet2_aac.metrics.statistics import Metric, mean_metric, weighted_mean


def sound_metrics(data_dir: Path, ids: Sequence[str], captions: Sequence[str]) -> dict[str, Metric]:
    """Micro F1, overall and by kind of scene, and the share of captions that name each sound once, and no other.

    Empty unless the directory has a file `sounds`, with lines of `<id> <kind> <noun>...`.
    """
    if not (data_dir / "sounds").exists():
        return {}
    scenes = {key: value.split() for key, value in read_mapping(data_dir / "sounds").items()}
    nouns = {noun for _, *present in scenes.values() for noun in present}
    present = [set(scenes[key][1:]) for key in ids]
    mentions = [[word for word in normalize_caption(caption).split() if word in nouns] for caption in captions]
    named = [set(words) for words in mentions]
    hits = np.array([2 * len(a & b) for a, b in zip(present, named, strict=True)])
    sizes = np.array([len(a) + len(b) for a, b in zip(present, named, strict=True)])
    kinds = np.array([scenes[key][0] for key in ids])

    def f1(counted: np.ndarray, per_clip: list[float] | None = None) -> Metric:
        statistic = weighted_mean(hits / sizes, sizes * counted)
        return Metric(float(statistic(np.ones((1, len(ids))))[0]), per_clip, statistic)

    return {
        "sound_f1": f1(np.ones(len(ids)), (hits / sizes).tolist()),
        **{f"sound_f1.{kind}": f1(kinds == kind) for kind in dict.fromkeys(kinds.tolist())},
        "sounds_right": mean_metric([sorted(a) == sorted(b) for a, b in zip(present, mentions, strict=True)]),
    }
