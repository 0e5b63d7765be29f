"""Scoring one system through aac-metrics."""

import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from aac_metrics.functional import bleu, cider_d, meteor, rouge_l, sbert_sim, spice, vocab
from aac_metrics.utils.tokenization import preprocess_mono_sents

from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.metrics import catalog, fense, java
from espnet2_aac.metrics.phrases import dangles, top_phrase_metric
from espnet2_aac.metrics.resampling import bleu_statistic, meteor_statistic, vocabulary_statistic
from espnet2_aac.metrics.spice import remembering
from espnet2_aac.metrics.statistics import Metric, digests, interval, mean_metric
from espnet2_aac.progress import progress
from espnet2_aac.text_models.embedders import load_sentence_model
from espnet2_aac.text_models.fluency import FluencyDetector

_DISFLUENCY_PENALTY = 0.9


@dataclass(frozen=True)
class Evaluation:
    names: Sequence[str]  # of the clips
    metrics: dict[str, Metric]
    not_computed: dict[str, str]
    tokenizer: str
    digests: dict[str, str]  # of the captions and of the references, which tell later what was scored

    def to_record(self) -> Record:
        """What `scores.json` holds."""
        per_clip = {name: metric.per_clip for name, metric in self.metrics.items() if metric.per_clip is not None}
        return {
            **dict.fromkeys(catalog.LABELS),
            **{name: metric.value for name, metric in self.metrics.items()},
            "not_computed": self.not_computed,
            "confidence_intervals": {name: interval(m, len(self.names)) for name, m in self.metrics.items()},
            "tokenizer": self.tokenizer,
            "digests": self.digests,
            "per_clip": {
                clip: {name: scores[index] for name, scores in per_clip.items()}
                for index, clip in enumerate(self.names)
            },
        }


def evaluate(
    names: Sequence[str], candidates: Sequence[str], references: Sequence[Sequence[str]], wanted: Sequence[str] = ()
) -> Evaluation:
    """Every metric that can be computed, or exactly those `wanted`, for which a failure is an error."""
    if wanted:
        catalog.require_available(wanted)
    not_computed = {n: "not asked for" for n in catalog.LABELS if n not in wanted} if wanted else catalog.obstacles()
    metrics = {}
    with tempfile.TemporaryDirectory() as scratch:
        scorer = _Scorer(candidates, references, Path(scratch))
        for name in progress([name for name in catalog.LABELS if name not in not_computed], "metrics"):
            try:
                metrics[name] = scorer.get(name)
            except AacError as error:
                if wanted:
                    raise AacError(f"{catalog.LABELS[name]} cannot be computed: {error}") from error
                not_computed[name] = str(error)
    return Evaluation(names, metrics, not_computed, scorer.tokenizer, digests(names, candidates, references))


class _Scorer:
    def __init__(self, candidates: Sequence[str], references: Sequence[Sequence[str]], scratch: Path) -> None:
        self._scratch, self._results = scratch, dict[str, Metric | AacError]()
        texts = [normalize_caption(text) for text in (*candidates, *(t for texts in references for t in texts))]
        found = java.find_java()
        if (obstacle := java.obstacle(found, java.TOKENIZER_JAR)) or found is None:
            self.tokenizer = f"spaces, on normalised captions, since {obstacle}"
        else:
            self.tokenizer = "Stanford's PTB tokenizer, on normalised captions"
            self._java = {"java_path": str(java.write_launcher(found, scratch)), "cache_path": str(java.tools_home())}
            # A last line that is not empty, which the tokenizer would drop.
            texts = self._run_java(preprocess_mono_sents, [*texts, "end"], tmp_path=str(scratch))[:-1]
        remaining = iter(texts)
        self._candidates = [next(remaining) for _ in candidates]
        self._references = [[next(remaining) for _ in texts] for texts in references]
        self._both = self._candidates, self._references

    def get(self, name: str) -> Metric:
        """Computed once, even if that fails."""
        if name not in self._results:
            try:
                self._results[name] = self._compute(name)
            except AacError as error:
                self._results[name] = error
        if isinstance(result := self._results[name], AacError):
            raise result
        return result

    def _compute(self, name: str) -> Metric:
        match name:
            case "bleu_1" | "bleu_2" | "bleu_3" | "bleu_4":
                corpus, clips = bleu(*self._both, n=int(name[-1]))
                return Metric(float(corpus[name]), clips[name].tolist(), bleu_statistic(*self._both, int(name[-1])))
            case "rouge_l":
                return mean_metric(rouge_l(*self._both)[1][name])
            case "cider_d":
                if len(self._candidates) < 2:
                    raise AacError("CIDEr-D weighs n-grams over a set, so it needs at least 2 clips")
                return mean_metric(cider_d(*self._both)[1][name])
            case "meteor":
                corpus, clips = self._run_java(meteor, *self._both)
                per_clip = clips[name].tolist()
                return Metric(float(corpus[name]), per_clip, meteor_statistic(per_clip, self._references))
            case "spice":
                with remembering(self._references, self._scratch) as home:
                    options = {"cache_path": str(home), "separate_cache_dir": False, "tmp_path": str(self._scratch)}
                    scores = self._run_java(spice, *self._both, **options)[1][name]
                return mean_metric(scores.nan_to_num(0.0))  # NaN: neither side had a tuple to match
            case "spider":
                return mean_metric((self._clips("cider_d") + self._clips("spice")) / 2)
            case "fer":
                return mean_metric([not fluent for fluent in FluencyDetector()(self._candidates)])
            case "spider_fl":
                return mean_metric(self._clips("spider") * self._fluency_factor)
            case "fense":
                model = load_sentence_model(fense.sentence_model(), "cpu")
                similarity = sbert_sim(*self._both, sbert_model=model, device="cpu")[1]["sbert_sim"]
                return mean_metric(similarity.numpy() * self._fluency_factor)
            case "dangling":
                return mean_metric(list(map(dangles, self._candidates)))
            case "top_trigram":
                return top_phrase_metric(self._candidates)
            case _:
                size = float(vocab(self._candidates, None, return_all_scores=False))
                distinct = [len(set(candidate.split())) for candidate in self._candidates]
                return Metric(size, distinct, vocabulary_statistic(self._candidates), shrinks=True)

    def _clips(self, name: str) -> np.ndarray:
        return np.array(self.get(name).per_clip)

    @cached_property
    def _fluency_factor(self) -> np.ndarray:
        return 1 - _DISFLUENCY_PENALTY * self._clips("fer")

    def _run_java(self, function: Callable[..., Any], *texts: Any, **options: object) -> Any:
        try:
            return function(*texts, **{**self._java, **options})
        except (subprocess.SubprocessError, OSError, ValueError, RuntimeError) as error:
            raise AacError(
                f"Java failed in {function.__name__} ({first_line(error)[:200]}); check that it has the memory, "
                f"or delete {java.tools_home()} and run '{java.INSTALL_COMMAND}'"
            ) from error
