"""A scored decoding as stage 12 left it, in `<work folder>/exp/<tag>/decode/<inference_tag>/<set>`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from espnet2_aac.data import formats
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.data.datadir import Clip, read_data_dir
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError, listing
from espnet2_aac.metrics.cider import CiderD
from espnet2_aac.metrics.resampling import bleu_statistic, meteor_statistic, vocabulary_statistic
from espnet2_aac.metrics.score import candidates_for
from espnet2_aac.metrics.sounds import sound_metrics
from espnet2_aac.metrics.statistics import Metric, digests, mean_metric

_LAYOUT = ("exp", "*", "decode", "*", "*", "scores.json")
_TOKENIZERS_APART = 0.005  # in CIDEr-D. Java's splits a few words, such as "cannot", that spaces do not


@dataclass(frozen=True)
class StoredDecoding:
    folder: Path  # absolute

    @property
    def set(self) -> str:
        return self.folder.name

    @property
    def inference_tag(self) -> str:
        return self.folder.parent.name

    @property
    def experiment(self) -> Path:
        return self.folder.parents[2]

    @property
    def work(self) -> Path:
        return self.experiment.parent.parent

    @property
    def data(self) -> Path:
        return self.work / "data" / self.set

    @cached_property
    def scores(self) -> Record:
        path = self.folder / _LAYOUT[-1]
        record = formats.load("scores", path)
        if not all(record.get(key) for key in ("per_clip", "confidence_intervals", "system")):
            raise AacError(f"{path}: not the scores that stage 12 writes")
        return record

    @cached_property
    def names(self) -> list[str]:
        """Of the clips, in the order in which every command resamples them."""
        return sorted(self.scores["per_clip"])

    @property
    def metric_names(self) -> list[str]:
        return list(self.scores["confidence_intervals"])

    @cached_property
    def references_digest(self) -> str:
        if "digests" in self.scores:
            return str(self.scores["digests"]["references"])
        return digests(self.names, self.captioned.values(), (clip.captions for clip in self.captioned))["references"]

    @cached_property
    def captioned(self) -> dict[Clip, str]:
        """The clips of `names` with their captions, if the files still hold what was scored."""
        by_name = {clip.name: clip for clip in read_data_dir(self.data)}
        if sorted(by_name) == self.names:
            captions = candidates_for(self.names, self.folder / "captions.csv")
            if self._were_scored(captions, [by_name[name].captions for name in self.names]):
                return {by_name[name]: caption for name, caption in zip(self.names, captions, strict=True)}
        raise AacError(f"{self.folder}: its captions or {self.data} have changed since scoring. Run stage 12 again")

    def metric(self, name: str) -> Metric:
        """A mean over clips needs only the scores. The others count words again, to be resampled."""
        per_clip = [self.scores["per_clip"][clip].get(name) for clip in self.names]
        if not name.startswith(("bleu", "meteor", "vocab", "sound_f1")):
            return mean_metric(per_clip)
        captions = [normalize_caption(caption) for caption in self.captioned.values()]
        references = [[normalize_caption(text) for text in clip.captions] for clip in self.captioned]
        if name.startswith("sound_f1"):
            if name not in (sounds := sound_metrics(self.data, [clip.id for clip in self.captioned], captions)):
                raise AacError(f"{self.data / 'sounds'}: has changed since {self.folder} was scored")
            return sounds[name]
        if name == "vocab.cands":
            return Metric(self.scores[name], per_clip, vocabulary_statistic(captions), shrinks=True)
        if name == "meteor":
            return Metric(self.scores[name], per_clip, meteor_statistic(per_clip, references))
        return Metric(self.scores[name], per_clip, bleu_statistic(captions, references, int(name[-1])))

    def _were_scored(self, captions: Sequence[str], references: Sequence[Sequence[str]]) -> bool:
        if "digests" in self.scores:
            return bool(digests(self.names, captions, references) == self.scores["digests"])
        # The first release stored no digests. Its CIDEr-D, which takes no time, tells the same.
        if not all(references) or self.scores["cider_d"] is None:
            return all(references)
        cider = CiderD(references)
        again = np.mean([cider.scores([text], texts) for text, texts in zip(captions, references, strict=True)])
        return bool(abs(again - self.scores["cider_d"]) <= _TOKENIZERS_APART)


def find_decodings(folder: Path) -> list[StoredDecoding]:
    """Those in a work folder, an experiment or any folder between them and one set's results."""
    if not folder.is_dir():
        raise AacError(f"{folder}: no such folder")
    root = Path(os.path.abspath(folder))  # not resolved: `exp` may be a link to another disk
    paths = [path for start in range(len(_LAYOUT)) for path in root.glob("/".join(_LAYOUT[start:]))]
    if not (paths := [path for path in paths if path.match("/".join(_LAYOUT[1:]))]):
        raise AacError(f"{folder}: holds no {'/'.join(_LAYOUT)}, which stage 12 writes")
    return [StoredDecoding(path.parent) for path in sorted(paths, key=_natural)]


def require_pairable(first: StoredDecoding, second: StoredDecoding) -> None:
    both = f"{first.folder} and {second.folder} cannot be paired"
    if apart := sorted(set(first.names) ^ set(second.names)):
        raise AacError(f"{both}: they were scored on different clips. Only one of them has {listing(apart, 5)}")
    if first.references_digest != second.references_digest:
        raise AacError(f"{both}: they were scored against different references")


def _natural(path: Path) -> list[str | int]:
    """So that seed10 follows seed9."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]
