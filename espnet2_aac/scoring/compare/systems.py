"""Runs that differ only in their seeds are one system, and one row."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from espnet2_aac.scoring.compare.settings import Settings, read_settings
from espnet2_aac.scoring.stored import StoredDecoding


@dataclass(frozen=True)
class Run:
    decoding: StoredDecoding
    settings: Settings
    name: str  # `tag/inference_tag`, after the work folder if there are several

    @cached_property
    def _training(self) -> object:
        known = self.settings.knows_training and self.settings.trained_here
        return known and (self.decoding.experiment, self.settings.effective(seeds=True, decoding=False))

    def shares_training(self, other: "Run") -> bool:
        """The same weights, or checkpoints of one training run."""
        same_weights = self.decoding.scores["system"]["model"] == other.decoding.scores["system"]["model"]
        return bool(same_weights or (self._training and self._training == other._training))


@dataclass(frozen=True)
class System:
    runs: Sequence[Run]

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @cached_property
    def name(self) -> str:
        """As a shell would abbreviate its runs: `seed{1,2,3}/beam`."""
        if len(self.runs) == 1:
            return self.runs[0].name
        names = [re.findall(r"(?s)\d+|[^\W\d_]+|.", run.name) for run in self.runs]  # numbers and words stay whole
        start = _shared_start(names)
        end = _shared_start([name[len(start) :][::-1] for name in names])[::-1]
        middles = ",".join("".join(name[len(start) : len(name) - len(end)]) for name in names)
        return "".join([*start, "{", middles, "}", *end])

    @cached_property
    def seeds(self) -> list[list[Run]]:
        """Several decodings of one training are one seed, unless there is no other training."""
        trainings = _groups(self.runs, Run.shares_training)
        return trainings if len(trainings) > 1 else [[run] for run in self.runs]

    def seeds_in_order_of(self, other: "System") -> list[list[Run]] | None:
        """If both were decoded from the same trainings."""
        matches = [[seed for seed in self.seeds if seed[0].shares_training(theirs[0])] for theirs in other.seeds]
        ordered = [found[0] for found in matches if len(found) == 1]
        return ordered if len({id(seed) for seed in ordered}) == len(self.seeds) == len(other.seeds) > 1 else None

    def matches(self, pattern: str) -> bool:
        """Its name, a shell pattern for one of its runs, or a folder that holds one."""
        return pattern == self.name or any(
            pattern == run.name
            or fnmatchcase(run.name, pattern)
            or (os.path.isdir(pattern) and run.decoding.folder.is_relative_to(os.path.abspath(pattern)))
            for run in self.runs
        )


def read_runs(decodings: Sequence[StoredDecoding]) -> list[Run]:
    root = os.path.commonpath([decoding.work for decoding in decodings])
    return [
        Run(d, read_settings(d), str(Path(d.work.relative_to(root), d.experiment.name, d.inference_tag)))
        for d in decodings
    ]


def group_runs(runs: Sequence[Run]) -> list[System]:
    """Of one set, in the order of their first runs."""
    without_seeds = {run.name: run.settings.complete and run.settings.effective(seeds=False) for run in runs}

    def alike(first: Run, second: Run) -> bool:
        return bool(without_seeds[first.name]) and without_seeds[first.name] == without_seeds[second.name]

    groups = [part for group in _groups(runs, alike) for part in _with_distinct_seeds(group)]
    order = [run.name for run in runs]
    return [System(group) for group in sorted(groups, key=lambda group: order.index(group[0].name))]


def _with_distinct_seeds(runs: list[Run]) -> list[list[Run]]:
    """Two runs with one seed differ in what no setting shows, such as their data, or else are one run twice."""
    settings = [run.settings.effective(seeds=True) for run in runs]
    if all(settings.count(own) == 1 for own in settings):
        return [runs]
    for place in (lambda run: run.decoding.work), (lambda run: run.decoding.inference_tag):
        if len(places := dict.fromkeys(map(place, runs))) > 1:
            parts = [[run for run in runs if place(run) == value] for value in places]
            return [group for part in parts for group in _with_distinct_seeds(part)]
    return [[run] for run in runs]


def _groups(runs: Iterable[Run], belong_together: Callable[[Run, Run], bool]) -> list[list[Run]]:
    groups: list[list[Run]] = []
    for run in runs:
        if group := next((group for group in groups if belong_together(group[0], run)), None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _shared_start(names: Sequence[Sequence[str]]) -> list[str]:
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*names, strict=False))]
