"""How a training run differs from the paper's, in sentences for the results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from espnet2_aac.config import Conf, flatten
from espnet2_aac.features.workspace import Workspace
from espnet2_aac.fileio.datadir import read_notes
from espnet2_aac.fileio.fingerprint import names_local_path
from espnet2_aac.mixup.mixups import is_mixup_dir
from espnet2_aac.settings import RELEASED_MODEL, RESUMABLE_OPTIONS, TrainConfig
from espnet2_aac.train.batches import EpochPlan
from espnet2_aac.train.schedule import usable_warmup

PAPER_FINETUNING: Conf = {"max_epoch": 40, "accum_grad": 4, "optim_conf": {"lr": 2e-5}}

# The built-in components' own defaults, so that spelling one out is no departure.
_PAPER_COMPONENTS: Conf = {
    "encoder_conf": {"checkpoint": RELEASED_MODEL, "layer": 10},
    "postencoder_conf": {"layers": 2, "heads": 12, "ffn_size": 1536, "kernel_size": 31, "dropout": 0.1},
    "embedder_conf": {"model": "hkunlp/instructor-xl", "instruction": "Represent the audio caption: "},
}
_MODEL_KEYS = ("encoder", "postencoder", "model_conf", "decoder_conf", "tokenizer", "embedder")
_WITHOUT_EFFECT = {*RESUMABLE_OPTIONS, "seed", "keep_nbest_models", "feats_type", "feats_bits"} - {"max_epoch"}


def differences(conf: Conf, paper: Conf) -> dict[str, str]:
    """`key value (paper: value)` for each setting that differs, by key."""
    expected = flatten(paper)
    return {
        key: f"{key} {_shown(value)}" + (f" (paper: {_shown(expected[key])})" if key in expected else "")
        for key, value in flatten(conf).items()
        if key not in expected or expected[key] != value
    }


def training_departures(workspace: Workspace, sets: Sequence[str], finetuning: bool, plan: EpochPlan) -> list[str]:
    """`sets` are the training sets and then the validation set."""
    config, stage = workspace.config, "Fine-tuning" if finetuning else "Pre-training"
    paper = TrainConfig.from_conf(_PAPER_COMPONENTS | (PAPER_FINETUNING if finetuning else {}), "the paper")
    changed = {k: v for k, v in differences(config.to_conf(), paper.to_conf()).items() if k not in _WITHOUT_EFFECT}
    model = [text for key, text in changed.items() if key.startswith(_MODEL_KEYS)]
    training = [text for key, text in changed.items() if not key.startswith(_MODEL_KEYS)]
    total, warmup = (
        plan.updates * config.trainer["max_epoch"],
        config.trainer["scheduler_conf"].get("warmup_steps", 0),
    )
    found = {
        "The audio encoder is untrained: its weights are random.": config.encoder_conf.get("checkpoint", "") is None,
        f"Model: {', '.join(model)}.": model,
        f"{stage}: {', '.join(training)}.": training,
        f"Trained on dumped features ({config.feats_bits} bits): the token grid is masked in place of SpecAugment "
        "on the spectrogram, and a mix-up keeps one gain and offset.": config.feats_type == "dumped",
        f"{stage} has only {total} updates, so its warm-up takes {usable_warmup(warmup, total)}.": warmup >= total,
        f"{stage} shares an update among {plan.devices} devices, so InfoNCE sees smaller batches.": (
            plan.accum_grad % plan.devices
        ),
    }
    departures = [sentence for sentence, holds in found.items() if holds]
    return departures + data_departures(workspace, sets, finetuning)


def data_departures(workspace: Workspace, sets: Sequence[str], finetuning: bool) -> list[str]:
    *train_sets, _ = sets
    departures = []
    if finetuning and train_sets != ["clotho_development"]:
        departures.append(f"Fine-tuned on {', '.join(train_sets)}, not on Clotho.")
    if not finetuning and "audiocaps_train" not in train_sets:
        departures.append(f"No AudioCaps: pre-training used {' and '.join(train_sets)} alone.")
    if not finetuning and not any(is_mixup_dir(workspace.data(name)) for name in train_sets):
        departures.append("Pre-training used no mix-ups.")
    return departures + [note for name in sets for note in read_notes(workspace.data(name))]


def _shown(value: Any) -> str:
    """A local path shows only its last part, since these sentences are packed with the model."""
    return Path(value).name if names_local_path(value) else "none" if value is None else str(value)
