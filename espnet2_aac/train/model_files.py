"""The files that make a training folder a model of its own, whatever becomes of the dumps and downloads."""

import logging
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.features.workspace import Workspace
from espnet2_aac.fileio.atomic import copy_file
from espnet2_aac.store.card import ENCODER_FILE, TOKENIZER_FILE, ModelCard
from espnet2_aac.train.batches import EpochPlan
from espnet2_aac.train.departures import training_departures
from espnet2_aac.train.summary import best_checkpoint

logger = logging.getLogger(__name__)


def write_model_files(
    folder: Path, workspace: Workspace, sets: Sequence[str], plan: EpochPlan, finetuning: bool, inherited: Sequence[str]
) -> None:
    """`inherited` are the departures of the model that fine-tuning starts from."""
    pretrained = workspace.pretrained
    departures = tuple(dict.fromkeys([*inherited, *training_departures(workspace, sets, finetuning, plan)]))
    for departure in departures:
        logger.info("Departure from the paper: %s", departure)
    weights = best_checkpoint(workspace.config.trainer.best_model_criterion[0])
    copy_file(pretrained.encoder_file, folder / ENCODER_FILE)
    copy_file(pretrained.tokenizer_file, folder / TOKENIZER_FILE)
    ModelCard(pretrained.architecture, pretrained.encoder, pretrained.embedder, weights, departures).save(folder)
