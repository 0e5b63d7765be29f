"""The files that make a training folder a model of its own, whatever becomes of the dumps and downloads."""

from pathlib import Path
from typing import Any

from espnet2_aac.features.workspace import Workspace
from espnet2_aac.fileio.atomic import copy_file, write_bytes
from espnet2_aac.fileio.datadir import read_notes
from espnet2_aac.fileio.fingerprint import Fingerprint, names_local_path
from espnet2_aac.mixup.directory import is_mixup_dir
from espnet2_aac.store.card import CARD_FILE, ENCODER_FILE, TOKENIZER_FILE, ModelCard, PhaseCard
from espnet2_aac.train.run import TrainingRun
from espnet2_aac.train.summary import best_checkpoint

MODEL_FILES = (CARD_FILE, ENCODER_FILE, TOKENIZER_FILE)


def model_files(folder: Path) -> Fingerprint:
    """It only guards their bytes. The run's own record says what they were made from."""
    return Fingerprint(folder, "model_files", "", MODEL_FILES)


def write_model_files(run: TrainingRun, devices: int) -> None:
    workspace, start = run.workspace, run.start_model and run.start_model.card
    mixed = [name for name in run.train_sets if is_mixup_dir(workspace.data(name))]
    phase = PhaseCard(
        name=run.phase or ("finetune" if start else "pretrain"),
        settings=without_paths(run.config.to_conf()),
        sets=tuple(name for name in run.train_sets if name not in mixed),
        mixups=len(workspace.all_captions(mixed)),
        updates=run.plan(devices).updates * run.config.trainer.max_epoch,
        devices=devices,
        notes=tuple(note for name in (*run.train_sets, run.valid_set) for note in notes_on(workspace, name)),
    )
    card = ModelCard(
        workspace.architecture,
        workspace.encoder.card,
        workspace.embedder.card if workspace.embedder else None,
        weights=best_checkpoint(run.config.trainer.best_model_criterion[0]),
        history=(*(start.history if start else ()), phase),
        departures=start.departures if start else (),
    )
    (fingerprint := model_files(run.folder)).clear()
    write_bytes(run.folder / ENCODER_FILE, workspace.encoder.weights())
    copy_file(workspace.tokenizer.file, run.folder / TOKENIZER_FILE)
    card.save(run.folder)
    fingerprint.write()


def notes_on(workspace: Workspace, name: str) -> list[str]:
    """What results that rest on this set must state."""
    notes = read_notes(workspace.data(name))
    if left_out := workspace.left_out.get(name):
        counts = f"{len(left_out):,} of the {len(workspace.clips(name)):,} clips of {name}"
        notes.append(f"{counts} could not be used, and were left out of pre-training (see left_out.tsv).")
    return notes


def without_paths(value: Any) -> Any:
    """A local path keeps only its last part, since a card is packed with its model."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    is_path = isinstance(value, str) and names_local_path(value.partition(":")[0])  # also in init_param
    return Path(value).name if is_path or names_local_path(value) else value
