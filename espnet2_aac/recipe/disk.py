"""How much disk the rest of an experiment needs."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from espnet2_aac.audio.clips import clip_seconds
from espnet2_aac.cache.shards import ShardedResult
from espnet2_aac.dumps.features import LOSSLESS_BITS
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained.hub import format_size
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.mixups import mixup_sets

type SetSizes = Mapping[str, tuple[int, float]]  # clips, and their mean seconds

_BEATS = (16000, 50 * 768)  # samples and feature values a second, assumed until the encoder is here
_MIXUP_LENGTH = 1.15  # the longer of two clips, relative to the mean
_FLAC_BYTES = 1.4  # a sample
# The checkpoint with Adam's two moments, its next version while that is written, and two epochs, in two stages.
_COPIES_OF_THE_WEIGHTS = 13


def measure_sets(experiment: Experiment) -> SetSizes:
    """From a sample of each data directory that is there already."""
    sizes = dict[str, tuple[int, float]]()
    for name in () if experiment.pretrain.extracted else experiment.recorded_sets:
        with suppress(AacError):  # stage 2 has yet to write or to mend it
            clips, seconds = experiment.workspace.clips(name), []
            for clip in clips[:: 1 + len(clips) // 50]:
                with suppress(AacError):  # stage 3 deals with it
                    seconds.append(clip_seconds(clip))
            sizes |= {name: (len(clips), sum(seconds) / len(seconds))} if seconds else {}
    return sizes


def needed_bytes(experiment: Experiment, sets: SetSizes, parameters: int) -> dict[Path, float]:
    """What each folder has yet to take. Shards that other settings made free no space, so they do not count."""
    needs, config = defaultdict[Path, float](float), experiment.pretrain
    needs[experiment.folder] = max(0, 4 * parameters * _COPIES_OF_THE_WEIGHTS - _size(experiment.folder))
    dumped, dump = experiment.trains and config.feats_type == "dumped", experiment.workspace.root / "dump"

    def add(seconds: float, sample_bytes: float, lossless: bool, name: Callable[[], str]) -> None:
        audio, value_bytes = {}, dumped * (LOSSLESS_BITS if lossless else config.feats_bits) / 8
        for own in experiment.workspace.streams:
            card = own.encoder.card if experiment.trains and own.encoder.is_current() else None
            rate, values = (card.sample_rate, card.tokens_per_second * card.output_size) if card else _BEATS
            audio[rate] = seconds * rate * sample_bytes * _share_left(own.audio, name)
            share = _share_left(partial(own.dump, lossless=lossless), name)
            needs[dump / "feats"] += seconds * values * value_bytes * share
        needs[dump / "raw"] += sum(audio.values())

    for name in () if config.extracted else sets.keys() & set(experiment.recorded_sets):
        add(sets[name][0] * sets[name][1], 4, name in (experiment.valid_set, *experiment.test_sets), partial(str, name))
    if dumped and experiment.has_mixups and experiment.train_set in sets:
        seconds = experiment.mixup_count * sets[experiment.train_set][1] * _MIXUP_LENGTH
        add(seconds, _FLAC_BYTES, False, lambda: mixup_sets(experiment)[0])
    return needs


def _share_left(dump_of: Callable[[str], ShardedResult[Any]], name: Callable[[], str]) -> float:
    try:
        return len((dump := dump_of(name())).missing) / len(dump.items)
    except AacError:  # not even its inputs are there
        return 1.0


def disk_problems(needs: Mapping[Path, float], downloads: Mapping[Path, float]) -> list[str]:
    """One for each file system that is too small."""
    missing, example = Counter[int](), dict[int, Path]()
    for folder, size in [*needs.items(), *downloads.items()]:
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
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # another run may be writing here
            size += path.lstat().st_size
    return size
