"""Extends ESPnet's trainer so that a run survives a kill at any moment, fails aloud and can validate by CIDEr-D."""

import logging
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from espnet2.torch_utils.set_all_random_seed import set_all_random_seed
from espnet2.train.reporter import Reporter, aggregate
from espnet2.train.trainer import Trainer, TrainerOptions
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from espnet2_aac.cache.keys import digest, file_digest
from espnet2_aac.config import flatten
from espnet2_aac.config.trainer import CIDER_D
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import atomic_open, link
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.errors import AacError
from espnet2_aac.metrics.cider import CiderD
from espnet2_aac.pretrained.weights import load_checkpoint, load_strictly
from espnet2_aac.train.folder import AVERAGES, CHECKPOINT_FILE, SUMMARY_FILE, Summary, best_checkpoint
from espnet2_aac.train.loader import Batch
from espnet2_aac.train.objective import ESPnetAACModel
from espnet2_aac.train.optimizer import WarmupLinearDecay
from espnet2_aac.train.progress import Display, ProgressTracker, save_progress
from espnet2_aac.train.run import TrainingRun

logger = logging.getLogger(__name__)

_IN_HISTORY = re.compile(r"\w+\.(loss(?!_scale$).*|acc|cider_d|optim0_lr0)")  # the statistics in the summary
_SHOWN_CLIPS = 4  # whose captions TensorBoard shows


@dataclass
class AACTrainerOptions(TrainerOptions):
    """Holds the options of ESPnet's trainer, and with them the run that is trained and its progress tracker."""

    run: TrainingRun
    tracker: ProgressTracker = field(init=False)


class AACTrainer(Trainer):
    """Runs ESPnet's training loop, adding atomic checkpoints, progress reports and captions of the validation set."""

    @classmethod
    def build_options(cls, args: Namespace) -> AACTrainerOptions:
        """Collect the trainer's options from the task's arguments."""
        if args.run.config.trainer.use_wandb and not args.use_wandb and not args.dist_rank:  # ESPnet turned it off
            raise AacError("use_wandb is true, but wandb is not logged in. Run 'wandb login'")
        return AACTrainerOptions(**vars(super().build_options(args)), run=args.run)

    @classmethod
    def run(cls, **arguments: Any) -> None:
        """Train to the last epoch, then write the averaged models and the summary. It takes ESPnet's arguments."""
        options, plan = arguments["trainer_options"], arguments["train_iter_factory"].plan
        updates, batches = plan.updates * options.max_epoch, plan.updates * plan.accumulation
        options.accum_grad = plan.accumulation
        options.log_interval = options.log_interval or max(10, batches // 20)
        [scheduler] = arguments["schedulers"]
        if isinstance(scheduler, WarmupLinearDecay):
            scheduler.set_total(updates)
        elif isinstance(scheduler, torch.optim.lr_scheduler.OneCycleLR) and (steps := scheduler.total_steps) < updates:
            raise AacError(f"scheduler_conf: total_steps is {steps}, but the run has {updates} updates")
        folder, is_first_rank = Path(options.output_dir), not arguments["distributed_option"].dist_rank
        report: Callable[..., None] | None = Display() if sys.stderr.isatty() else None
        if options.run.phase:  # a recipe's job writes to a log, and the command that started it shows this file
            report = partial(save_progress, folder)
        options.tracker = ProgressTracker(options.max_epoch, batches, report if is_first_rank else None)

        # ESPnet's loop has no hook for how it saves or averages checkpoints.
        with (
            patch("torch.save", partial(_save_atomically, torch.save)),
            patch("espnet2.train.trainer.average_nbest_models", _average_best_epochs),
        ):
            if is_first_rank:
                for path in folder / SUMMARY_FILE, *folder.glob(AVERAGES):  # only a finished run has them
                    path.unlink(missing_ok=True)
                if options.resume and (folder / CHECKPOINT_FILE).exists():
                    _restore_epoch_files(folder, options.best_model_criterion)
            super().run(**arguments)
        if is_first_rank:
            _write_summary(folder, options.best_model_criterion[0], options.max_epoch)

    @staticmethod
    def resume(checkpoint: Path, model: torch.nn.Module, **arguments: Any) -> None:
        """Load the model, optimiser and scheduler from a checkpoint, with a clear error if it does not fit."""
        load_strictly(model, _read_checkpoint(checkpoint)[0], checkpoint)
        Trainer.resume(checkpoint, model, **arguments)

    @classmethod
    def train_one_epoch(cls, iterator: Iterable[Batch], **arguments: Any) -> bool:
        """Train for one epoch while reporting progress, and raise an `AacError` if no update could be made."""
        options, reporter = arguments["options"], arguments["reporter"]
        epoch, rank = reporter.get_epoch(), arguments["distributed_option"].dist_rank or 0
        # ESPnet gives all devices one seed, and so the same dropout and SpecAugment masks.
        set_all_random_seed(int(digest(options.seed, epoch, rank), 16) % 2**32)
        batches = options.tracker.track(iterator, epoch, lambda: float(aggregate(reporter.stats["loss"])))
        if super().train_one_epoch(iterator=batches, **arguments):
            raise AacError(f"no update of epoch {epoch} had a finite gradient. Lower lr in optim_conf")
        return False

    @classmethod
    def validate_one_epoch(cls, model: Any, iterator: Iterable[Batch], **arguments: Any) -> None:
        """Compute the validation statistics, and caption validation clips if CIDEr-D or TensorBoard needs that."""
        options, reporter, ranks = arguments["options"], arguments["reporter"], arguments["distributed_option"]
        needs_cider, shows = options.run.config.trainer.scores_captions, options.use_tensorboard and not ranks.dist_rank
        unwrapped = model.module if isinstance(model, DistributedDataParallel) else model
        captions = ValidationCaptions(options.run, unwrapped)
        batches = captions.collect(iterator, every_clip=needs_cider) if needs_cider or shows else iterator
        super().validate_one_epoch(model=model, iterator=batches, **arguments)
        if needs_cider:
            reporter.register({CIDER_D: captions.cider_d(ranks.distributed)})
            reporter.next()
        options.tracker.end_epoch({name: float(aggregate(values)) for name, values in reporter.stats.items()})
        if shows:
            from torch.utils.tensorboard import SummaryWriter

            with SummaryWriter(str(options.run.folder / "tensorboard" / "captions")) as writer:
                writer.add_text("captions", captions.markdown(), reporter.get_epoch())


@dataclass
class ValidationCaptions:
    """Collects the captions that the model gives validation clips after one epoch. Each rank captions its batches."""

    run: TrainingRun
    model: ESPnetAACModel
    by_id: dict[str, str] = field(default_factory=dict)

    def collect(self, batches: Iterable[Batch], every_clip: bool) -> Iterator[Batch]:
        """Yield the batches unchanged, captioning all their clips or only the first few on the way."""
        for ids, batch in batches:
            yield ids, batch  # first, since DDP's forward pass gives this rank the batch-norm statistics that are saved
            count = len(ids) if every_clip else _SHOWN_CLIPS - len(self.by_id)
            if count:
                speech, lengths = batch["speech"][:count], batch["speech_lengths"][:count]
                decoded = self.model.caption(speech, lengths, self.run.longest_valid_caption)
                for key, tokens in zip(ids, decoded, strict=False):
                    self.by_id[key] = normalize_caption(self.run.tokenizer.decode(tokens))

    def cider_d(self, distributed: bool) -> float:
        """Compute CIDEr-D over the whole validation set. Every rank must call this, to pool its captions."""
        captions, examples = self.by_id, self.run.valid_examples
        if distributed:
            by_rank: list[dict[str, str]] = [{}] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(by_rank, captions)
            captions = {key: caption for found in by_rank for key, caption in found.items()}
        cider = CiderD([example.captions for example in examples])
        return sum(cider.scores([captions[e.id]], e.captions)[0] for e in examples) / len(examples)

    def markdown(self) -> str:
        """Format a Markdown table of the first few clips, with each one's caption and a reference."""
        shown = [example for example in self.run.valid_examples if example.id in self.by_id][:_SHOWN_CLIPS]
        rows = [("Clip", "Caption", "A reference"), ("---",) * 3]
        rows += [(example.id, self.by_id[example.id], example.captions[0]) for example in shown]
        return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)


def _save_atomically(save: Callable[..., None], content: dict[str, Any], path: Path) -> None:
    """Write a checkpoint with `save`, so that a kill leaves either the old file or the whole new one."""
    with atomic_open(path) as stream:
        save(formats.versioned("checkpoint", content) if path.name == CHECKPOINT_FILE else content, stream)


def _read_checkpoint(path: Path) -> tuple[dict[str, Tensor], Reporter]:
    """Read the model's weights and the statistics of all epochs from `checkpoint.pth`."""
    checkpoint, reporter = formats.check_version("checkpoint", load_checkpoint(path), path), Reporter()
    reporter.load_state_dict(checkpoint["reporter"])
    return checkpoint["model"], reporter


def _restore_epoch_files(folder: Path, criteria: list[list[str]]) -> None:
    """Write the last epoch's weights and the links to the best epochs, which a kill after the checkpoint loses."""
    weights, reporter = _read_checkpoint(folder / CHECKPOINT_FILE)
    last = folder / f"{reporter.get_epoch()}epoch.pth"
    if not last.exists():
        torch.save(weights, last)
    link(folder / "latest.pth", last.name)
    for criterion in criteria:
        link(folder / best_checkpoint(criterion), f"{reporter.get_best_epoch(*criterion)}epoch.pth")


def _average_best_epochs(
    output_dir: Path, reporter: Reporter, best_model_criterion: list[list[str]], nbest: list[int]
) -> None:
    """Write the mean weights of each criterion's `nbest` best epochs, under the file names that ESPnet uses.

    ESPnet's own function reads the epochs unchecked, takes the best one alone if there are too few, sums integer
    buffers, and rounds frozen weights.
    """
    for phase, statistic, mode in best_model_criterion:
        ranking = [output_dir / f"{epoch}epoch.pth" for epoch in reporter.sort_epochs(phase, statistic, mode)]
        for count in sorted({min(count, len(ranking)) for count in nbest}):
            average = output_dir / f"{phase}.{statistic}.ave_{count}best.pth"
            if count == 1:
                link(average, ranking[0].name)
            else:
                logger.info("Averaging the %d best epochs into %s", count, average)
                torch.save(_mean_weights(ranking[:count]), average)
        link(output_dir / f"{phase}.{statistic}.ave.pth", average.name)


def _mean_weights(paths: list[Path]) -> dict[str, Tensor]:
    """Average the weights in these files. Integers keep the first file's value, and frozen weights stay exact."""
    first = load_checkpoint(paths[0])
    changes = {key: torch.zeros_like(value) for key, value in first.items() if value.is_floating_point()}
    for weights in map(load_checkpoint, paths[1:]):
        for key, change in changes.items():
            change += weights[key] - first[key]
    return first | {key: first[key] + change / len(paths) for key, change in changes.items()}


def _write_summary(folder: Path, criterion: list[str], max_epoch: int) -> None:
    """Write `summary.json`, which marks the run as finished and holds its best epoch and each epoch's statistics."""
    _, reporter = _read_checkpoint(folder / CHECKPOINT_FILE)
    epochs = [flatten(stats) for _, stats in sorted(reporter.stats.items())]
    history = [{key: value for key, value in stats.items() if _IN_HISTORY.fullmatch(key)} for stats in epochs]
    best = reporter.get_best_epoch(*criterion)
    path = folder / f"{best}epoch.pth"
    load_checkpoint(path)  # so that no digest vouches for a damaged file
    Summary(max_epoch, best, file_digest(path), history).save(folder)
