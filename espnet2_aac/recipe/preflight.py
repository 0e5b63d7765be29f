"""Stage 1: fetch every pretrained model, and report at once all that a later stage would fail on."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from espnet2_aac.config import Conf
from espnet2_aac.corpora.survey import Survey
from espnet2_aac.decode.scorers import NO_EMBEDDING_HEAD
from espnet2_aac.embedders import EMBEDDERS
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError
from espnet2_aac.features.pretrained import architecture_of
from espnet2_aac.fileio.assets import Asset, declared_assets
from espnet2_aac.fileio.fingerprint import Fingerprint, digest, signature
from espnet2_aac.fluency import FluencyDetector, detector_asset, detector_path
from espnet2_aac.mixup.published import locate_published, published_assets
from espnet2_aac.recipe.disk import disk_problems, measure_sets, needed_bytes
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.registry import Registry
from espnet2_aac.scoring import catalog
from espnet2_aac.scoring.fense import fetch_fense_models
from espnet2_aac.store.locate import model_asset
from espnet2_aac.store.scorers import load_embedder, reranking_embedder
from espnet2_aac.validation import check_arguments

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Check:
    run: Callable[[], object]
    assets: Callable[[], Sequence[Asset]] = list  # it runs only once these are here


@dataclass(frozen=True)
class _Download:
    check: str
    asset: Asset
    size: int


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
        # A round's downloads can name further ones, as a model names its embedder.
        waiting, fetched = checks, set[tuple[str, str]]()
        while waiting:
            failed, downloads = _attempt(waiting, fetched)
            _report(problems + failed + self._disk_problems(downloads))
            _report(_attempt({f"{d.check}, {d.asset.name}": _Check(d.asset.fetch) for d in downloads}, ())[0])
            fetched |= {(download.check, download.asset.name) for download in downloads}
            waiting = {download.check: checks[download.check] for download in downloads}
        _report(problems)
        self._check_metrics(fetch=bool(checks))
        passed.write()

    def _models_are_here(self) -> bool:
        if self._experiment.trains:
            return self._experiment.workspace.pretrained.has_encoder
        return ModelSource(self._experiment).folder.exists()

    def _disk_problems(self, downloads: Sequence[_Download]) -> list[str]:
        experiment = self._experiment
        sizes = Counter({Path(experiment.workdir, "downloads"): self._corpora.download_bytes})
        for download in {d.asset.name: d for d in sorted(downloads, key=lambda d: d.size)}.values():
            sizes[download.asset.folder] += download.size
        sets = {**self._corpora.sets, **measure_sets(experiment)}
        return disk_problems(needed_bytes(experiment, sets, self._parameters), sizes)

    def _checks(self) -> dict[str, _Check]:
        experiment, pretrained = self._experiment, self._experiment.workspace.pretrained
        trains, inference, mixups = experiment.trains, experiment.inference, experiment.mixup_file
        filters_mixups = experiment.mixup_sets and experiment.mixup_fluency and experiment.mixup_source != "rule"
        checks: list[tuple[str, object, Callable[[], object], Callable[[], Sequence[Asset]]]] = [
            ("Encoder (encoder_conf, or BEATS in db.sh)", trains, lambda: pretrained.encoder, self._encoder_assets),
            ("Embedder (embedder_conf)", trains, lambda: pretrained.embedder, self._embedder_assets),
            ("Tokenizer", trains, lambda: pretrained.vocabulary, self._tokenizer_assets),
            ("Training config", trains, self._check_training, list),
            ("--pretrained_model", trains and experiment.pretrained_model, self._check_start, self._start_assets),
            ("--inference_aac_model", not trains, ModelSource(experiment).run, self._imported_assets),
            ("Reranking's embedder", not trains or inference.embedder, self._check_reranking, self._reranking_assets),
            (
                "Mix-ups",
                "mixup_published" in experiment.mixup_sets,
                lambda: locate_published(mixups),
                lambda: published_assets(mixups),
            ),
            ("LLM", "mixup_llm" in experiment.mixup_sets, self._check_llm, list),
            ("Fluency", filters_mixups or inference.uses_detector, self._check_detector, self._detector_assets),
        ]
        return {name: _Check(run, assets) for name, needed, run, assets in checks if needed}

    def _encoder_assets(self) -> list[Asset]:
        config, done = self._experiment.pretrain, self._experiment.workspace.pretrained.has_encoder
        return [] if done else _declared(ENCODERS, config.encoder, config.encoder_conf)

    def _embedder_assets(self) -> list[Asset]:
        config = self._experiment.pretrain
        if config.embedder is None or self._experiment.workspace.pretrained._embedder_record.exists():
            return []
        return _declared(EMBEDDERS, config.embedder, config.embedder_conf, given=1)

    def _tokenizer_assets(self) -> list[Asset]:
        from espnet2_aac.store.tokenizer import tokenizer_asset

        done = self._experiment.workspace.pretrained._tokenizer_dir.exists()
        return [] if done else [tokenizer_asset(self._experiment.pretrain.tokenizer)]

    def _start_assets(self) -> list[Asset]:
        start = model_asset(self._experiment.pretrained_model)
        return [start, *self._encoder_assets(), *self._embedder_assets(), *self._tokenizer_assets()]

    def _imported_assets(self) -> list[Asset]:
        return [model_asset(self._experiment.inference_aac_model)]

    def _reranking_assets(self) -> list[Asset]:
        """Which embedder a model names is known only once the model is here."""
        experiment, source = self._experiment, ModelSource(self._experiment)
        first = self._embedder_assets() if experiment.trains else self._imported_assets()
        if any(asset.missing_bytes() for asset in first):
            return first
        source.run()
        card = experiment.workspace.pretrained.embedder if experiment.trains else source.card.embedder
        override = experiment.inference.embedder
        if card is None or not experiment.inference.uses_embedder or (card.local_files and override is None):
            return []
        card = reranking_embedder(card, override)
        return _declared(EMBEDDERS, card.name, card.conf, given=1)

    def _detector_assets(self) -> list[Asset]:
        asset = detector_asset(self._experiment.inference.fluency_detector)
        return [replace(asset, missing_bytes=_fluency_way_out()(asset.missing_bytes))]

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
        if not experiment.inference.uses_embedder:
            return
        card = reranking_embedder(card, experiment.inference.embedder)
        if (size := load_embedder(card, "cpu")(["a sound"]).shape[1]) != card.size:
            raise AacError(f"its vectors have {size} values, but the model's audio embeddings have {card.size}")

    def _check_llm(self) -> None:
        from espnet2_aac.mixup.chat import api_key

        if not self._experiment.workspace.data("mixup_llm").exists():
            api_key()

    def _check_detector(self) -> None:
        with _fluency_way_out():
            FluencyDetector(self._experiment.inference.fluency_detector)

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
    if inference.search_conf.max_length > model.max_caption_tokens:
        yield "Decoding config: max_length is above max_tokens in the model's decoder_conf"


@contextmanager
def _fluency_way_out() -> Iterator[None]:
    try:
        yield
    except AacError as error:
        way_out = "--mixup_fluency false --inference_args '--fluency false'"
        raise AacError(f"{error}; or do without, as a stated departure: {way_out}") from error


def _declared(registry: Registry, name: str, conf: Conf, given: int = 0) -> list[Asset]:
    component = registry.get_class(name)
    return declared_assets(component, check_arguments(component, conf, f"{registry.kind}_conf of {name!r}", given))


def _attempt(checks: dict[str, _Check], fetched: Collection[tuple[str, str]]) -> tuple[list[str], list[_Download]]:
    """The distinct problems, and the downloads that the other checks wait for."""
    problems: dict[str, str] = {}
    downloads: list[_Download] = []
    for name, check in checks.items():
        try:
            assets = [asset for asset in check.assets() if (name, asset.name) not in fetched]
            if missing := [_Download(name, asset, size) for asset in assets if (size := asset.missing_bytes())]:
                downloads += missing
            else:
                check.run()
        except AacError as error:
            problems.setdefault(str(error), name)
    return [f"{name}: {problem}" for problem, name in problems.items()], downloads


def _report(problems: Sequence[str]) -> None:
    if problems:
        items = (f"{number}. {problem}".replace("\n", "\n   ") for number, problem in enumerate(problems, 1))
        raise AacError("\n\n".join(["the recipe cannot run yet.", *items]))
