"""Stage 1: fetch every pretrained model, and report at once all that a later stage would fail on."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from espnet2_aac.corpora.survey import Survey
from espnet2_aac.decode.rerank import NO_EMBEDDING_HEAD
from espnet2_aac.errors import AacError
from espnet2_aac.features.pretrained import architecture_of
from espnet2_aac.fileio.fingerprint import Fingerprint, digest, signature
from espnet2_aac.fileio.hub import DownloadDeferred, cache_dir, defer_downloads
from espnet2_aac.fluency import FluencyDetector, detector_path
from espnet2_aac.mixup.published import locate_published
from espnet2_aac.recipe.disk import disk_problems, measure_sets, needed_bytes
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.scoring import catalog
from espnet2_aac.scoring.fense import fetch_fense_models
from espnet2_aac.store.scorers import load_embedder

logger = logging.getLogger(__name__)


class Preflight:
    def __init__(self, experiment: Experiment, corpora: Survey, gpu_problem: str | None) -> None:
        self._experiment, self._corpora, self._gpu_problem = experiment, corpora, gpu_problem
        self._parameters = 0

    def run(self) -> None:
        """Nothing large is downloaded while anything is known to be missing."""
        experiment = self._experiment
        value = digest(signature(asdict(experiment) | {"workdir": None}), detector_path().exists())
        passed = Fingerprint(experiment.folder, "setup", value)
        checks = {} if passed.is_current() and self._models_are_here() else self._checks()
        problems = [f"Corpus: {problem}" for problem in self._corpora.problems]
        if self._gpu_problem:
            problems.append(f"GPU: {self._gpu_problem}")
        if experiment.trains:
            problems += _conflicts(experiment)
        with defer_downloads():
            failed, deferred = _attempt(checks)
        if checks:
            sets = {**self._corpora.sets, **measure_sets(experiment)}
            downloads = {
                Path(experiment.workdir, "downloads"): self._corpora.download_bytes,
                cache_dir(): sum(deferred.values()),
            }
            failed += disk_problems(needed_bytes(experiment, sets, self._parameters), downloads)
        _report(problems + failed)
        _report(_attempt({name: checks[name] for name in deferred})[0])
        self._check_metrics(fetch=bool(checks))
        passed.write()

    def _models_are_here(self) -> bool:
        if self._experiment.trains:
            return self._experiment.workspace.pretrained.has_encoder
        return ModelSource(self._experiment).folder.exists()

    def _checks(self) -> dict[str, Callable[[], object]]:
        experiment, pretrained = self._experiment, self._experiment.workspace.pretrained
        filters_mixups = experiment.mixup_sets and experiment.mixup_fluency and experiment.mixup_source != "rule"
        checks: list[tuple[str, object, Callable[[], object]]] = [
            ("Encoder (encoder_conf, or BEATS in db.sh)", experiment.trains, lambda: pretrained.encoder),
            ("Embedder (embedder_conf)", experiment.trains, lambda: pretrained.embedder),
            ("Tokenizer", experiment.trains, lambda: pretrained.vocabulary),
            ("Training config", experiment.trains, self._check_training),
            ("--pretrained_model", experiment.trains and experiment.pretrained_model, self._check_start),
            ("--inference_aac_model", not experiment.trains, ModelSource(experiment).run),
            ("Reranking's embedder", not experiment.trains or experiment.inference.embedder, self._check_reranking),
            ("Mix-ups", "mixup_published" in experiment.mixup_sets, lambda: locate_published(experiment.mixup_file)),
            ("LLM", "mixup_llm" in experiment.mixup_sets, self._check_llm),
            ("Fluency", filters_mixups or experiment.inference.uses_detector, self._check_detector),
        ]
        return {name: check for name, needed, check in checks if needed}

    def _check_training(self) -> None:
        """Builds the model, with stand-ins for the sizes of pretrained parts, which may not be here yet."""
        import torch

        from espnet2_aac.model.caption_model import CaptionModel
        from espnet2_aac.tasks.aac import build_optimizer

        with torch.device("meta"):
            model = CaptionModel(architecture_of(self._experiment.pretrain))
        self._parameters = sum(parameter.numel() for parameter in model.parameters())
        for config in self._experiment.pretrain, self._experiment.finetune:
            build_optimizer(config, torch.nn.Linear(1, 1))

    def _check_start(self) -> None:
        from espnet2_aac.train.start import load_start

        load_start(self._experiment.pretrained_model, self._experiment.workspace.pretrained)

    def _check_reranking(self) -> None:
        experiment, source = self._experiment, ModelSource(self._experiment)
        source.run()
        card = experiment.workspace.pretrained.embedder if experiment.trains else source.card.embedder
        embed = load_embedder(card, experiment.inference, "cpu")
        if embed is not None and card is not None and (size := embed(["a sound"]).shape[1]) != card.size:
            raise AacError(f"its vectors have {size} values, but the model's audio embeddings have {card.size}")

    def _check_llm(self) -> None:
        from espnet2_aac.mixup.chat import api_key

        if not self._experiment.workspace.data("mixup_llm").exists():
            api_key()

    def _check_detector(self) -> None:
        try:
            FluencyDetector(self._experiment.inference.fluency_detector)
        except AacError as error:
            way_out = "--mixup_fluency false --inference_args '--fluency false'"
            raise AacError(f"{error}; or do without, as a stated departure: {way_out}") from error

    def _check_metrics(self, fetch: bool) -> None:
        wanted = self._experiment.metrics
        if fetch and {"fense", "fer", "spider_fl"} & catalog.obstacles().keys() & set(wanted or catalog.LABELS):
            with suppress(AacError):  # what stays missing is reported just below
                fetch_fense_models()
        catalog.require_available(wanted)
        for reason, names in catalog.by_reason({} if wanted else catalog.obstacles()).items():
            logger.warning("Stage 12 will not compute %s: %s", names, reason)


def _conflicts(experiment: Experiment) -> Iterator[str]:
    """Settings that are each right, but not together."""
    model, inference = experiment.pretrain, experiment.inference
    if not experiment.ngpu and (model.trainer.use_amp or experiment.finetune.trainer.use_amp):
        yield "Training config: use_amp needs a GPU, but --ngpu is 0"
    if inference.uses_embedder and model.embedder is None:
        yield f"Decoding config: {NO_EMBEDDING_HEAD}"
    if inference.search_conf.max_length > model.decoder_conf.max_tokens:
        yield "Decoding config: max_length is above max_tokens in the model's decoder_conf"


def _attempt(checks: dict[str, Callable[[], object]]) -> tuple[list[str], dict[str, int]]:
    """The distinct problems, and the sizes of the downloads that were put off."""
    problems: dict[str, str] = {}
    deferred = {}
    for name, check in checks.items():
        try:
            check()
        except AacError as error:
            problems.setdefault(str(error), name)
        except DownloadDeferred as download:
            deferred[name] = download.size
    return [f"{name}: {problem}" for problem, name in problems.items()], deferred


def _report(problems: Sequence[str]) -> None:
    if problems:
        items = (f"{number}. {problem}".replace("\n", "\n   ") for number, problem in enumerate(problems, 1))
        raise AacError("\n\n".join(["the recipe cannot run yet.", *items]))
