"""How much disk the rest of an experiment needs."""

import shutil
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from espnet2_aac.errors import AacError
from espnet2_aac.features.workspace import LOSSLESS_BITS
from espnet2_aac.fileio.audio import duration
from espnet2_aac.fileio.datadir import read_data_dir
from espnet2_aac.fileio.hub import format_size
from espnet2_aac.recipe.experiment import Experiment

type SetSizes = Mapping[str, tuple[int, float]]  # clips, and their mean seconds

_BEATS = (16000, 50 * 768)  # samples and feature values a second, assumed until the encoder is here
_MIXUP_LENGTH = 1.15  # the longer of two clips, relative to the mean
_FLAC_BYTES = 1.4  # a sample
# The checkpoint with Adam's two moments, its next version while that is written, and two epochs, in two stages.
_COPIES_OF_THE_WEIGHTS = 13


def measure_sets(experiment: Experiment) -> SetSizes:
    """From a sample of each data directory that is there already."""
    sizes = {}
    for name in experiment.recorded_sets:
        with suppress(AacError):  # stage 2 has yet to write or to mend it
            clips = read_data_dir(experiment.workspace.data(name))
            seconds = [c.span[1] - c.span[0] if c.span else duration(c.path) for c in clips[:: 1 + len(clips) // 50]]
            sizes[name] = len(clips), sum(seconds) / len(seconds)
    return sizes


def needed_bytes(experiment: Experiment, sets: SetSizes, parameters: int) -> dict[Path, float]:
    """The final size of each folder that the experiment fills."""
    workspace, config = experiment.workspace, experiment.pretrain
    known = workspace.pretrained.has_encoder
    card = workspace.pretrained.encoder if known else None
    rate, values = (card.sample_rate, card.tokens_per_second * card.output_size) if card else _BEATS
    dumped = experiment.trains and config.feats_type == "dumped"
    seconds = {name: sets[name][0] * sets[name][1] for name in experiment.recorded_sets if name in sets}
    if dumped and experiment.train_set in sets:
        seconds |= dict.fromkeys(
            experiment.mixup_sets, experiment.mixup_count * sets[experiment.train_set][1] * _MIXUP_LENGTH
        )

    needs: dict[Path, float] = {experiment.folder: 4 * parameters * _COPIES_OF_THE_WEIGHTS}
    features = workspace.features_dir if known else workspace.root / "dump" / "feats" / "new"
    for name, length in seconds.items():
        needs[workspace.audio_dir(name, rate)] = length * rate * (_FLAC_BYTES if name in experiment.mixup_sets else 4)
        if dumped:
            lossless = name == experiment.valid_set or name in experiment.test_sets
            needs[features / name] = length * values * (LOSSLESS_BITS if lossless else config.feats_bits) / 8
    return needs


def disk_problems(needs: Mapping[Path, float], downloads: Mapping[Path, float]) -> list[str]:
    """One for each file system that is too small. `downloads` come on top of what their folders hold."""
    missing, example = Counter[int](), dict[int, Path]()
    rest = [(folder, max(0, size - _size(folder))) for folder, size in needs.items()]
    for folder, size in [*rest, *downloads.items()]:
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        missing[existing.stat().st_dev] += int(size)
        example.setdefault(existing.stat().st_dev, existing)
    return [
        f"{example[device]}: about {format_size(size)} of disk are needed, and {format_size(free)} are free. "
        "Give another --workdir (or HF_HOME, for models); or halve the features' dump with "
        "--aac_args '--feats_bits 8', or do without it with --feats_type raw"
        for device, size in missing.items()
        if size > (free := shutil.disk_usage(example[device]).free)
    ]


def _size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*"))
