"""`AACTask`: automated audio captioning on ESPnet's `AbsTask`."""

import argparse
import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import yaml
from espnet2.tasks.abs_task import AbsTask
from espnet2.train.distributed_utils import DistributedOption, get_rank, get_world_size

from espnet2_aac.cache.results import bring_up_to_date
from espnet2_aac.errors import AacError, reporting_errors
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.pretrained.weights import load_strictly, with_prefix
from espnet2_aac.tasks import options
from espnet2_aac.train.batches import EpochPlan
from espnet2_aac.train.folder import write_model_files
from espnet2_aac.train.loader import Loader, collate, preprocess
from espnet2_aac.train.objective import ESPnetAACModel
from espnet2_aac.train.optimizer import build_optimizer
from espnet2_aac.train.run import TrainingRun
from espnet2_aac.train.starting_weights import load_part
from espnet2_aac.train.trainer import AACTrainer

logger = logging.getLogger(__name__)


class Arguments(argparse.Namespace):
    """ESPnet's options, and beside them our run. It is a slot, since ESPnet writes all else to `config.yaml`."""

    __slots__ = ("run",)
    run: TrainingRun

    def __init__(self, run: TrainingRun, **others: Any) -> None:
        super().__init__(**others)
        self.run = run


class AACTask(AbsTask):
    trainer = AACTrainer
    class_choices_list = options.CHOICES

    @classmethod
    def main(cls, args: argparse.Namespace | None = None, cmd: Sequence[str] | None = None) -> None:
        """The command `aac_train`."""
        args = args or options.parse_arguments(cls.get_parser(), None if cmd is None else list(cmd))
        if args.print_config:
            print(yaml.safe_dump(options.config_of(args).to_conf(), sort_keys=False), end="")
            return
        run = options.run_of(args)
        bring_up_to_date(lambda: run.workspace.parts)
        cls.train(run, **vars(args))

    @classmethod
    def train(cls, run: TrainingRun, **others: Any) -> None:
        """`others` are ESPnet's options that no config has, such as `ngpu` and `resume`."""
        args = cls.get_parser().parse_args([])
        ours = {"output_dir": str(run.folder), "train_set": list(run.train_sets), "valid_set": run.valid_set}
        vars(args).update(others | run.config.to_conf() | ours, init_param=[])  # ESPnet would load those leniently
        if args.use_amp and not args.ngpu:
            raise AacError("use_amp needs a GPU, but --ngpu is 0")
        if args.ngpu > cls.count_devices():
            raise AacError(f"--ngpu is {args.ngpu}, but PyTorch finds {cls.count_devices()} GPUs here")
        args.multiprocessing_distributed = args.ngpu > 1  # never DataParallel
        args.run = replace(run, workspace=replace(run.workspace)) if args.ngpu > 1 else run  # without what it has read
        try:
            super().main(args)
        except torch.multiprocessing.ProcessExitedException as error:
            raise AacError(f"training failed on one of the GPUs ({error}); its message is above") from error
        finally:
            for rank in multiprocessing.active_children() if args.multiprocessing_distributed else ():
                rank.kill()

    @classmethod
    def count_devices(cls) -> int:
        return torch.cuda.device_count()

    @classmethod
    def main_worker(cls, args: argparse.Namespace) -> None:
        if not args.multiprocessing_distributed:
            return cls._work(Arguments(**vars(args)))
        threading.Thread(target=_end_with_parent, daemon=True).start()
        with reporting_errors():
            cls._work(Arguments(**vars(args)))

    @classmethod
    def _work(cls, args: Arguments) -> None:
        torch.backends.cudnn.allow_tf32 = args.use_tf32  # PyTorch's default is True, and ESPnet only turns it on
        if not args.distributed:
            write_model_files(args.run, 1)
        elif not get_rank(args.dist_rank, args.dist_launcher):
            write_model_files(args.run, get_world_size(args.dist_world_size, args.dist_launcher))
        super().main_worker(args)

    @classmethod
    def add_task_arguments(cls, parser: argparse.ArgumentParser) -> None:
        options.add_arguments(parser)

    @classmethod
    def required_data_names(cls, train: bool = True, inference: bool = False) -> tuple[str, ...]:
        return ("speech",) if inference else ("speech", "text")

    @classmethod
    def optional_data_names(cls, train: bool = True, inference: bool = False) -> tuple[str, ...]:
        return ()

    @classmethod
    def build_preprocess_fn(cls, args: Arguments, train: bool) -> Callable[..., Any]:
        workspace = args.run.workspace
        embeddings = workspace.embeddings(args.run.train_sets if train else [args.run.valid_set])
        return partial(preprocess, args.run.tokenizer, embeddings.vectors() if embeddings else None)

    @classmethod
    def build_collate_fn(cls, args: Arguments, train: bool) -> Callable[..., Any]:
        return partial(collate, args.run.workspace.architecture.pad_id)

    @classmethod
    def build_model(cls, args: Arguments) -> ESPnetAACModel:
        workspace, config, start = args.run.workspace, args.run.config, args.run.take_start_model()
        encoder = None
        if config.feats_type == "raw":
            encoder = workspace.encoder.load("cpu") if start is None else start.encoder
        torch.manual_seed(args.seed)  # again, since the ranks may have loaded different things so far
        architecture = workspace.architecture if start else workspace.untrained_architecture
        model = ESPnetAACModel(CaptionModel(architecture), encoder, workspace.encoder.card.bands, config)
        if start is not None:
            model.model.load_state_dict(start.model.state_dict())
            for name, term in model.objective.named_children():
                if stored := with_prefix(start.objective, f"{name}."):
                    load_strictly(term, stored, f"{args.run.start}, {name}")
        for part in config.init_params:
            load_part(model, part, workspace, config)
        model.objective.prepare(partial(args.run.corpus, "cuda" if args.ngpu else "cpu"))
        if config.specaug and not model.augmenter.functions["spectrogram"]:
            logger.info("There is no spectrogram to augment, so the encoder's output is masked instead")
        names = [f"{name}." for name, _ in model.named_parameters()]
        if unknown := [key for key in args.freeze_param if not any(n.startswith(f"{key}.") for n in names)]:
            raise AacError(f"freeze_param: the model has no {unknown[0]!r}; its parts are named like 'model.decoder'")
        return model

    @classmethod
    def build_optimizers(cls, args: Arguments, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        return [build_optimizer(args.run.config, model)]

    @classmethod
    def build_iter_factory(
        cls, args: Arguments, distributed_option: DistributedOption, mode: str, kwargs: Any = None
    ) -> Loader:
        run, train = args.run, mode == "train"
        devices = distributed_option.dist_world_size if distributed_option.distributed else 1
        validation = EpochPlan(len(run.valid_examples), args.valid_batch_size or args.batch_size, 1, devices)
        return Loader(
            run.train_examples if train else run.valid_examples,
            run.plan(devices) if train else validation,
            train,
            cls.build_preprocess_fn(args, train),
            cls.build_collate_fn(args, train),
            seed=args.seed,
            rank=distributed_option.dist_rank or 0,
            workers=args.num_workers,
            gpu=torch.cuda.current_device() if args.ngpu and torch.cuda.is_available() else None,
        )


def _end_with_parent() -> None:
    """A rank does not hold the training folder's lock, so it may not outlive the process that does."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
