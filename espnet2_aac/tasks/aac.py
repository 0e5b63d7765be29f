"""`AACTask`: automated audio captioning on ESPnet's `AbsTask`."""

import argparse
import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from espnet2.tasks.abs_task import AbsTask, optim_classes, scheduler_classes
from espnet2.train.distributed_utils import DistributedOption

from espnet2_aac.errors import AacError, reporting_errors
from espnet2_aac.features.workspace import Workspace
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.settings.training import TrainConfig
from espnet2_aac.tasks import options
from espnet2_aac.tasks.espnet_model import ESPnetAACModel
from espnet2_aac.train.batches import EpochPlan
from espnet2_aac.train.examples import collect_examples
from espnet2_aac.train.loader import Loader
from espnet2_aac.train.model_files import write_model_files
from espnet2_aac.train.optimizer import WarmupLinearDecay, parameter_groups
from espnet2_aac.train.preprocess import collate, preprocess
from espnet2_aac.train.start import load_start
from espnet2_aac.train.trainer import AACTrainer
from espnet2_aac.validation import check_arguments

logger = logging.getLogger(__name__)

scheduler_classes["warmuplineardecay"] = WarmupLinearDecay  # ESPnet has no hook for another scheduler


class AACTask(AbsTask):
    trainer = AACTrainer
    class_choices_list = options.CHOICES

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
    def build_preprocess_fn(cls, args: argparse.Namespace, train: bool) -> Callable[..., Any]:
        workspace = _workspace(args)
        embeddings = workspace.embeddings if workspace.config.embedder else None
        return partial(preprocess, workspace.pretrained.load_tokenizer(), embeddings)

    @classmethod
    def build_collate_fn(cls, args: argparse.Namespace, train: bool) -> Callable[..., Any]:
        return partial(collate, _workspace(args).pretrained.vocabulary["pad_id"])

    @classmethod
    def build_model(cls, args: argparse.Namespace) -> ESPnetAACModel:
        workspace = _workspace(args)
        config, pretrained = workspace.config, workspace.pretrained
        architecture = pretrained.architecture
        torch.manual_seed(args.seed)  # again, in case a pretrained part had to be loaded just now
        model = CaptionModel(architecture)
        start = load_start(args.pretrained_model, pretrained) if args.pretrained_model else None
        if start is not None:
            model.load_state_dict(start.model.state_dict())
        encoder = None
        if config.feats_type == "raw":
            encoder = pretrained.load_encoder("cpu") if start is None else start.encoder
        wrapper = ESPnetAACModel(model, encoder, pretrained.encoder.bands, config)
        if config.specaug and not wrapper.augmenter.functions["spectrogram"]:
            logger.info("There is no spectrogram to augment, so the encoder's output is masked instead")
        names = [f"{name}." for name, _ in wrapper.named_parameters()]
        if unknown := [key for key in args.freeze_param if not any(n.startswith(f"{key}.") for n in names)]:
            raise AacError(f"freeze_param: the model has no {unknown[0]!r}; its parts are named like 'model.decoder'")
        if not args.dist_rank:
            inherited = start.card.departures if start else ()
            plan = _epoch_plan(config, len(collect_examples(workspace, args.train_set)), args.dist_world_size)
            sets = [*args.train_set, args.valid_set]
            write_model_files(Path(args.output_dir), workspace, sets, plan, start is not None, inherited)
        return wrapper

    @classmethod
    def build_optimizers(cls, args: argparse.Namespace, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        return [build_optimizer(options.config_of(args), model)]

    @classmethod
    def build_iter_factory(
        cls, args: argparse.Namespace, distributed_option: DistributedOption, mode: str, kwargs: Any = None
    ) -> Loader:
        workspace, train = _workspace(args), mode == "train"
        examples = collect_examples(workspace, args.train_set if train else [args.valid_set])
        devices = distributed_option.dist_world_size if distributed_option.distributed else 1
        plan = _epoch_plan(workspace.config, len(examples), devices)
        if not train:
            plan = EpochPlan(len(examples), args.valid_batch_size or args.batch_size, 1, devices)
        return Loader(
            examples,
            plan,
            train,
            workspace.pretrained.encoder.sample_rate,
            cls.build_preprocess_fn(args, train),
            cls.build_collate_fn(args, train),
            seed=args.seed,
            rank=distributed_option.dist_rank or 0,
            workers=args.num_workers,
            max_epoch=args.max_epoch,
        )

    @classmethod
    def main(cls, args: argparse.Namespace | None = None, cmd: Sequence[str] | None = None) -> None:
        args = args or options.parse_arguments(cls.get_parser(), None if cmd is None else list(cmd))
        if args.print_config:
            print(yaml.safe_dump(options.config_of(args).to_conf(), sort_keys=False), end="")
            return
        if missing := [f"--{name}" for name in args.required if getattr(args, name) is None]:
            raise AacError(f"these options are required: {', '.join(missing)}")
        if args.ngpu > torch.cuda.device_count():
            raise AacError(f"--ngpu is {args.ngpu}, but PyTorch finds {torch.cuda.device_count()} GPUs here")
        if args.use_amp and not args.ngpu:
            raise AacError("use_amp needs a GPU, but --ngpu is 0")
        vars(args).update(asdict(options.config_of(args).trainer))
        args.multiprocessing_distributed = args.ngpu > 1  # never DataParallel
        try:
            super().main(args)
        except torch.multiprocessing.ProcessExitedException as error:
            raise AacError(f"training failed on one of the GPUs ({error}); its message is above") from error
        finally:
            for rank in multiprocessing.active_children() if args.multiprocessing_distributed else ():
                rank.kill()

    @classmethod
    def main_worker(cls, args: argparse.Namespace) -> None:
        if not args.multiprocessing_distributed:
            return super().main_worker(args)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        with reporting_errors():
            super().main_worker(args)


def build_optimizer(config: TrainConfig, model: torch.nn.Module) -> torch.optim.Optimizer:
    """Also checks the scheduler's settings, which ESPnet would meet with a traceback."""
    settings = asdict(config.trainer)
    for kind, table in ("optim", optim_classes), ("scheduler", scheduler_classes):
        if settings[kind] is not None:
            if settings[kind] not in table:
                raise AacError(f"unknown {kind} {settings[kind]!r}. Known: {', '.join(table)}")
            check_arguments(table[settings[kind]], settings[f"{kind}_conf"], f"{kind}_conf", given=1)
    fused = {"fused": True} if settings["optim"] == "adamw" else {}
    try:
        return optim_classes[settings["optim"]](parameter_groups(model), **fused | settings["optim_conf"])
    except (ValueError, TypeError) as error:
        raise AacError(f"optim_conf: {error}") from error


def _end_with_parent() -> None:
    """A rank does not hold the work folder's lock, so it may not outlive the process that does."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _workspace(args: argparse.Namespace) -> Workspace:
    return Workspace(Path(args.workdir), options.config_of(args))


def _epoch_plan(config: TrainConfig, clips: int, devices: int | None) -> EpochPlan:
    return EpochPlan(config.epoch_clips or clips, config.trainer.batch_size, config.trainer.accum_grad, devices or 1)
