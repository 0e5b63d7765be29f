"""Estimates how much disk space the rest of an experiment needs."""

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
_FLOAT_BYTES, _FLAC_BYTES = 4.0, 1.4  # for one sample
# The checkpoint with Adam's two moments, its next version while that is written, and two epochs, in two stages.
_COPIES_OF_THE_WEIGHTS = 13


def measure_sets(experiment: Experiment) -> SetSizes:
    """Return each existing set's number of clips and their mean seconds, measured on about 50 of its clips."""
    sizes = dict[str, tuple[int, float]]()
    for name in () if experiment.pretrain.extracted else experiment.recorded_sets:
        with suppress(AacError):  # stage 2 has yet to write or to mend it
            clips, seconds = experiment.workspace.clips(name), []
            for clip in clips[:: 1 + len(clips) // 50]:
                with suppress(AacError):  # stage 3 deals with it
                    seconds.append(clip_seconds(clip))
            if seconds:
                sizes[name] = len(clips), sum(seconds) / len(seconds)
    return sizes


def needed_bytes(experiment: Experiment, sets: SetSizes, parameters: int) -> dict[Path, float]:
    """Estimate how many more bytes the experiment will write to its own folder and to each folder of dumps.

    Shards that other settings made free no space, so they do not count.
    """
    needs, config = defaultdict[Path, float](float), experiment.pretrain
    needs[experiment.folder] = max(0, 4 * parameters * _COPIES_OF_THE_WEIGHTS - _size(experiment.folder))
    is_dumped, dump = experiment.trains and config.feats_type == "dumped", experiment.workspace.root / "dump"
    names = () if config.extracted else sets.keys() & set(experiment.recorded_sets)
    audio = [(name, sets[name][0] * sets[name][1], _FLOAT_BYTES) for name in names]
    if is_dumped and experiment.has_mixups and experiment.train_set in sets:
        name = ".not_made_yet"  # a set that does not exist needs all of its space
        with suppress(AacError):
            [name] = mixup_sets(experiment)
        audio.append((name, experiment.mixup_count * sets[experiment.train_set][1] * _MIXUP_LENGTH, _FLAC_BYTES))
    for name, seconds, sample_bytes in audio:
        lossless, by_rate = name in (experiment.valid_set, *experiment.test_sets), {}
        value_bytes = (LOSSLESS_BITS if lossless else config.feats_bits) / 8 if is_dumped else 0
        for stream in experiment.workspace.streams:
            card = stream.encoder.card if experiment.trains and stream.encoder.is_current() else None
            rate, values = (card.sample_rate, card.tokens_per_second * card.output_size) if card else _BEATS
            by_rate[rate] = seconds * rate * sample_bytes * _share_left(partial(stream.audio, name))
            needs[dump / "feats"] += seconds * values * value_bytes * _share_left(partial(stream.dump, name, lossless))
        needs[dump / "raw"] += sum(by_rate.values())
    return needs


def disk_problems(needs: Mapping[Path, float], downloads: Mapping[Path, float]) -> list[str]:
    """Return a message for each file system that has too little free space for these bytes, given by folder."""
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


def _share_left(get_dump: Callable[[], ShardedResult[Any]]) -> float:
    """Return the share of a dump's clips that has yet to be made."""
    try:
        dump = get_dump()
        return len(dump.missing) / len(dump.items)
    except AacError:  # not even its inputs are there
        return 1.0


def _size(folder: Path) -> int:
    """Return the total bytes of everything below a folder."""
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # another run may be writing here
            size += path.lstat().st_size
    return size
