"""ESPnet's trainer, made to survive a kill at any moment and to fail aloud.

Captions of the validation set after an epoch: a few for TensorBoard, or all for CIDEr-D.
"""

import logging
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from espnet2.main_funcs.average_nbest_models import average_nbest_models
from espnet2.torch_utils.set_all_random_seed import set_all_random_seed
from espnet2.train.reporter import Reporter, aggregate
from espnet2.train.trainer import Trainer, TrainerOptions
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from espnet2_aac.cache.keys import digest, file_digest
from espnet2_aac.config.trainer import CIDER_D
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import atomic_open, link
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.errors import AacError
from espnet2_aac.metrics.cider import CiderD
from espnet2_aac.model.precision import Arithmetic
from espnet2_aac.pretrained.weights import load_checkpoint, load_strictly
from espnet2_aac.train.examples import Example
from espnet2_aac.train.folder import AVERAGES, CHECKPOINT_FILE, SUMMARY_FILE, Summary, best_checkpoint
from espnet2_aac.train.loader import Batch
from espnet2_aac.train.optimizer import WarmupLinearDecay
from espnet2_aac.train.progress import Display, Tracker, save_progress
from espnet2_aac.train.run import TrainingRun

logger = logging.getLogger(__name__)


_IN_HISTORY = re.compile(r"loss(?!_scale$).*|acc|cider_d|optim0_lr0")


@dataclass
class Options(TrainerOptions):
    run: TrainingRun
    tracker: Tracker = field(init=False)


class AACTrainer(Trainer):
    @classmethod
    def build_options(cls, args: Namespace) -> Options:
        return Options(**vars(super().build_options(args)), run=args.run)

    @classmethod
    def run(cls, **arguments: Any) -> None:
        options, plan = arguments["trainer_options"], arguments["train_iter_factory"].plan
        options.accum_grad = plan.accumulation
        options.log_interval = options.log_interval or max(10, plan.updates * plan.accumulation // 20)
        for scheduler in arguments["schedulers"]:
            if isinstance(scheduler, WarmupLinearDecay):
                scheduler.set_total(plan.updates * options.max_epoch)
        folder, is_first = Path(options.output_dir), not arguments["distributed_option"].dist_rank
        # A recipe's job writes to a log, and the command that started it shows what it stores.
        listeners = [partial(save_progress, folder)] if options.run.phase else [Display()] * sys.stderr.isatty()
        options.tracker = Tracker(options.max_epoch, plan.updates * plan.accumulation, listeners if is_first else [])

        with _atomic_saves():
            if is_first:
                for path in folder / SUMMARY_FILE, *folder.glob(AVERAGES):  # only a finished run has them
                    path.unlink(missing_ok=True)
                if options.resume and (folder / CHECKPOINT_FILE).exists():
                    _complete_last_epoch(folder, options.best_model_criterion)
            super().run(**arguments)
            if is_first:
                _, reporter = _read_checkpoint(folder / CHECKPOINT_FILE)
                _complete_averages(folder, reporter, options.best_model_criterion, options.keep_nbest_models)
                _write_summary(folder, reporter, options.best_model_criterion[0], options.max_epoch)

    @staticmethod
    def resume(checkpoint: Path, model: torch.nn.Module, **arguments: Any) -> None:
        load_strictly(model, _read_checkpoint(checkpoint)[0], checkpoint)  # for its clearer errors
        Trainer.resume(checkpoint, model, **arguments)

    @classmethod
    def train_one_epoch(cls, iterator: Iterable[Batch], **arguments: Any) -> bool:
        options, reporter = arguments["options"], arguments["reporter"]
        epoch, rank = reporter.get_epoch(), arguments["distributed_option"].dist_rank or 0
        # ESPnet gives all devices one seed, and so the same dropout and SpecAugment masks.
        set_all_random_seed(int(digest(options.seed, epoch, rank), 16) % 2**32)
        batches = options.tracker.passing(iterator, epoch, lambda: float(aggregate(reporter.stats["loss"])))
        if super().train_one_epoch(iterator=batches, **arguments):
            raise AacError(f"no update of epoch {epoch} had a finite gradient. Lower lr in optim_conf")
        return False

    @classmethod
    def validate_one_epoch(cls, model: Any, iterator: Iterable[Batch], **arguments: Any) -> None:
        options, reporter = arguments["options"], arguments["reporter"]
        run, own = options.run, model.module if isinstance(model, DistributedDataParallel) else model
        scores = run.config.trainer.scores_captions
        shows = options.use_tensorboard and not arguments["distributed_option"].dist_rank

        def caption(speech: torch.Tensor, lengths: torch.Tensor) -> list[str]:
            found = own.caption(speech, lengths, run.longest_valid_caption)
            return [normalize_caption(run.tokenizer.decode(tokens)) for tokens in found]

        captions = ValidationCaptions(run.valid_examples, caption)
        batches = captions.passing(iterator, every_clip=scores) if scores or shows else iterator
        with Arithmetic("fp32", "cuda" if options.ngpu else "cpu", packs=False):
            super().validate_one_epoch(model=model, iterator=batches, **arguments)
        if scores:
            reporter.register({CIDER_D: captions.cider_d(arguments["distributed_option"].distributed)})
            reporter.next()
        options.tracker.validated({name: float(aggregate(values)) for name, values in reporter.stats.items()})
        if shows:
            from torch.utils.tensorboard import SummaryWriter

            with SummaryWriter(str(run.folder / "tensorboard" / "captions")) as writer:
                writer.add_text("captions", captions.markdown(), reporter.get_epoch())


@contextmanager
def _atomic_saves() -> Iterator[None]:
    """`Trainer.run` overwrites its checkpoint in place, and offers no hook around that."""
    save = torch.save

    def save_atomically(content: dict[str, Any], path: Path) -> None:
        with atomic_open(path) as stream:
            save(formats.versioned("checkpoint", content) if path.name == CHECKPOINT_FILE else content, stream)

    torch.save = save_atomically  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.save = save


def _read_checkpoint(path: Path) -> tuple[dict[str, torch.Tensor], Reporter]:
    checkpoint, reporter = formats.check_version("checkpoint", load_checkpoint(path), path), Reporter()
    reporter.load_state_dict(checkpoint["reporter"])
    return checkpoint["model"], reporter


def _complete_last_epoch(folder: Path, criteria: list[list[str]]) -> None:
    """The checkpoint is saved first. Write what a kill may have kept from following it."""
    weights, reporter = _read_checkpoint(folder / CHECKPOINT_FILE)
    last = folder / f"{reporter.get_epoch()}epoch.pth"
    if not last.exists():
        torch.save(weights, last)
    link(folder / "latest.pth", last.name)
    for criterion in criteria:
        if reporter.has(*criterion[:2]):
            link(folder / best_checkpoint(criterion), f"{reporter.get_best_epoch(*criterion)}epoch.pth")


def _complete_averages(folder: Path, reporter: Reporter, criteria: list[list[str]], counts: list[int]) -> None:
    """ESPnet reads the epochs unchecked, and takes the best one alone if there are fewer than it is to average."""
    try:
        for path in folder.glob("[0-9]*epoch.pth") if max(counts) > 1 else ():
            load_checkpoint(path)
    except AacError:
        for path in folder.glob(AVERAGES):
            path.unlink()
        raise
    if (epochs := reporter.get_epoch()) < max(counts):
        logger.warning("keep_nbest_models is %d, but there are only %d epochs to average", max(counts), epochs)
        average_nbest_models(folder, reporter, criteria, epochs)


def _write_summary(folder: Path, reporter: Reporter, criterion: list[str], max_epoch: int) -> None:
    history = [
        {
            f"{phase}.{name}": stats[phase][name]
            for phase in stats
            for name in stats[phase]
            if _IN_HISTORY.fullmatch(name)
        }
        for _, stats in sorted(reporter.stats.items())
    ]
    best = reporter.get_best_epoch(*criterion)
    load_checkpoint(path := folder / f"{best}epoch.pth")  # so that no digest vouches for a damaged file
    Summary(max_epoch, best, file_digest(path), history).save(folder)


_SHOWN_CLIPS = 4


@dataclass
class ValidationCaptions:
    """Of one epoch. Each rank captions its own batches."""

    examples: Sequence[Example]
    caption: Callable[[Tensor, Tensor], list[str]]  # of a batch's `speech` and `speech_lengths`
    found: dict[str, str] = field(default_factory=dict)  # by id

    def passing(self, batches: Iterable[Batch], every_clip: bool) -> Iterator[Batch]:
        """The `batches`, captioned as they pass, so that they are read once."""
        for ids, batch in batches:
            if count := len(ids) if every_clip else min(len(ids), _SHOWN_CLIPS - len(self.found)):
                captions = self.caption(batch["speech"][:count], batch["speech_lengths"][:count])
                self.found.update(zip(ids[:count], captions, strict=True))
            yield ids, batch

    def cider_d(self, distributed: bool) -> float:
        """Of the whole set, whose n-gram weights no batch or rank could know. Every rank must call it."""
        found = self.found
        if distributed:
            shares: list[dict[str, str]] = [{}] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(shares, found)
            found = {key: caption for share in shares for key, caption in share.items()}
        cider = CiderD([example.captions for example in self.examples])
        return sum(cider.scores([found[e.id]], e.captions)[0] for e in self.examples) / len(self.examples)

    def markdown(self) -> str:
        """The same clips in every epoch."""
        shown = [example for example in self.examples if example.id in self.found][:_SHOWN_CLIPS]
        rows = [("Clip", "Caption", "A reference"), ("---",) * 3]
        rows += [(example.id, self.found[example.id], example.captions[0]) for example in shown]
        return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
