"""How a training run differs from the paper's, in sentences for the results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from espnet2_aac.config import Conf, flatten
from espnet2_aac.features.workspace import Workspace
from espnet2_aac.fileio.datadir import read_notes
from espnet2_aac.fileio.fingerprint import names_local_path
from espnet2_aac.mixup.mixups import is_mixup_dir
from espnet2_aac.settings.model import RELEASED_MODEL
from espnet2_aac.settings.trainer import RESUMABLE_KEYS
from espnet2_aac.settings.training import TrainConfig
from espnet2_aac.train.batches import EpochPlan
from espnet2_aac.train.schedule import usable_warmup

# The built-in components' own defaults, so that spelling one out is no departure.
PAPER_COMPONENTS: Conf = {
    "encoder_conf": {"checkpoint": RELEASED_MODEL, "layer": 10},
    "postencoder_conf": {"layers": 2, "heads": 12, "ffn_size": 1536, "kernel_size": 31, "dropout": 0.1},
    "embedder_conf": {"model": "hkunlp/instructor-xl", "instruction": "Represent the audio caption: "},
}
_PAPER_FINETUNING: Conf = {"max_epoch": 40, "accum_grad": 4, "optim_conf": {"lr": 2e-5}}
_PAPER_BEATS_FILE = "BEATs_iter3_plus_AS2M_finetuned_on_AS2M_cpt1.pt"

_MODEL_KEYS = ("encoder", "postencoder", "model_conf", "decoder_conf", "tokenizer", "embedder")
_NOT_LISTED = {*RESUMABLE_KEYS, "seed", "keep_nbest_models", "feats_type", "feats_bits"} - {"max_epoch"}


def training_departures(workspace: Workspace, sets: Sequence[str], finetuning: bool, plan: EpochPlan) -> list[str]:
    """`sets` are the training sets and then the validation set."""
    return [
        *departures_in_settings(workspace.config, finetuning),
        *_departures_in_updates(workspace.config, finetuning, plan),
        *_departures_in_data(workspace, sets[:-1], finetuning),
        *(note for name in sets for note in read_notes(workspace.data(name))),
    ]


def departures_in_settings(config: TrainConfig, finetuning: bool) -> list[str]:
    paper = TrainConfig.from_conf(PAPER_COMPONENTS | (_PAPER_FINETUNING if finetuning else {}), "the paper")
    changed = differences(config.to_conf(), paper.to_conf())
    checkpoint = config.encoder_conf.get("checkpoint", "")
    if checkpoint is None or Path(str(checkpoint)).name == _PAPER_BEATS_FILE:
        del changed["encoder_conf.checkpoint"]

    departures = []
    if checkpoint is None:
        departures.append("The audio encoder is untrained: its weights are random.")
    if model := [text for key, text in changed.items() if key.startswith(_MODEL_KEYS)]:
        departures.append(f"Model: {', '.join(model)}.")
    if rest := [text for key, text in changed.items() if not key.startswith(_MODEL_KEYS) and key not in _NOT_LISTED]:
        departures.append(f"{_stage(finetuning)}: {', '.join(rest)}.")
    if config.feats_type == "dumped":
        departures.append(
            f"Trained on dumped features ({config.feats_bits} bits): the token grid is masked in place of "
            "SpecAugment on the spectrogram, and a mix-up keeps one gain and offset."
        )
    return departures


def differences(conf: Conf, paper: Conf) -> dict[str, str]:
    """`key value (paper: value)` for each setting that differs, by key."""
    expected = flatten(paper)
    return {
        key: f"{key} {_shown(value)}" + (f" (paper: {expected[key]})" if expected.get(key) is not None else "")
        for key, value in flatten(conf).items()
        if key not in expected or expected[key] != value
    }


def _departures_in_updates(config: TrainConfig, finetuning: bool, plan: EpochPlan) -> list[str]:
    departures, stage = [], _stage(finetuning)
    total, warmup = plan.updates * config.trainer.max_epoch, config.trainer.scheduler_conf.get("warmup_steps", 0)
    if config.trainer.scheduler == "warmuplineardecay" and warmup >= total:
        departures.append(f"{stage} has only {total} updates, so its warm-up takes {usable_warmup(warmup, total)}.")
    if plan.accum_grad % plan.devices:
        departures.append(f"{stage} shares an update among {plan.devices} devices, so InfoNCE sees smaller batches.")
    return departures


def _departures_in_data(workspace: Workspace, train_sets: Sequence[str], finetuning: bool) -> list[str]:
    if finetuning:
        return [] if list(train_sets) == ["clotho_development"] else [f"Fine-tuned on {train_sets[0]}, not on Clotho."]
    departures = []
    if "audiocaps_train" not in train_sets:
        departures.append(f"No AudioCaps: pre-training used {' and '.join(train_sets)} alone.")
    if not any(is_mixup_dir(workspace.data(name)) for name in train_sets):
        departures.append("Pre-training used no mix-ups.")
    return departures


def _stage(finetuning: bool) -> str:
    return "Fine-tuning" if finetuning else "Pre-training"


def _shown(value: Any) -> str:
    """A local path shows only its last part, since these sentences are packed with the model."""
    return Path(value).name if names_local_path(value) else "none" if value is None else str(value)
