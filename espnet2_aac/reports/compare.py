"""One table for each set: every system's mean and spread over seeds, and its difference from a baseline.

Runs that differ only in their seeds are one system, and one row.
"""

import logging
import os
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError, closest, listing
from espnet2_aac.metrics.catalog import label, resolve_names
from espnet2_aac.metrics.statistics import Difference, Metric, average, difference_over_seeds
from espnet2_aac.reports.settings import Settings, differing, read_settings
from espnet2_aac.reports.stored import StoredDecoding, find_decodings, require_pairable

logger = logging.getLogger(__name__)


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


_HEADLINES = ("cider_d", "spider", "spider_fl", "fense", "sound_f1")
_MOST_METRICS = 3


@dataclass(frozen=True)
class Score:
    mean: float
    spread: float | None  # the standard deviation over seeds
    by_seed: list[float]
    difference: Difference | None  # None for the baseline


@dataclass(frozen=True)
class Row:
    name: str
    folders: list[str]
    seeds: int
    is_baseline: bool
    paired_by_seed: bool
    settings: Record  # those that are not the table's usual ones
    settings_complete: bool
    scores: dict[str, Score]


@dataclass(frozen=True)
class Table:
    set: str
    clips: int
    metrics: list[str]
    usual_settings: Record
    rows: list[Row]
    notes: list[str]


def compare(
    folders: Sequence[Path],
    sets: Sequence[str] = (),
    metrics: Sequence[str] = (),
    baseline: str | None = None,
    names: Sequence[Sequence[str]] = (),
) -> list[Table]:
    """`names` are pairs of a pattern and a name. Their rows come first, and the first is the usual baseline."""
    decodings = list({d.folder.resolve(): d for folder in folders for d in find_decodings(folder)}.values())
    present = list(dict.fromkeys(decoding.set for decoding in decodings))
    for name in sets:
        if name not in present:
            raise AacError(f"no scores on a set {name!r}{closest(name, present)}. There are: {listing(present)}")
    runs = read_runs([decoding for decoding in decodings if not sets or decoding.set in sets])
    by_set = {name: group_runs([run for run in runs if run.decoding.set == name]) for name in sets or present}

    everywhere = [system for systems in by_set.values() for system in systems]
    baseline = next((pattern for pattern, name in names if name == baseline), baseline)
    for pattern in [pattern for pattern, _ in names] + [baseline] * (baseline is not None):
        if not any(system.matches(str(pattern)) for system in everywhere):
            known = dict.fromkeys(system.name for system in everywhere)
            raise AacError(f"{pattern!r} matches no row. There are: {listing(known, 30)}")
    return [_table(_named(_plainest_first(s, folders[0]), names), metrics, baseline) for s in by_set.values()]


def _plainest_first(systems: Sequence[System], folder: Path) -> list[System]:
    """Of the systems in `folder`, the one with the fewest unusual settings leads: a sweep varies that one."""
    _, unusual = differing([system.settings for system in systems], systems[0].settings)
    ranks = [(not s.matches(str(folder)), len(own), -len(s.seeds)) for s, own in zip(systems, unusual, strict=True)]
    plainest = systems[ranks.index(min(ranks))]
    return [plainest, *(system for system in systems if system is not plainest)]


def _find(pattern: str, systems: Sequence[System]) -> System | None:
    found = [system for system in systems if system.matches(pattern)]
    if len(found) > 1:
        raise AacError(f"{pattern!r} matches {len(found)} rows, not one: {listing(system.name for system in found)}")
    return found[0] if found else None


def _named(systems: Sequence[System], names: Sequence[Sequence[str]]) -> dict[str, System]:
    chosen = [(name, system) for pattern, name in names if (system := _find(pattern, systems))]
    rest = [(system.name, system) for system in systems if all(system is not other for _, other in chosen)]
    if not len(chosen + rest) == len(named := dict(chosen + rest)) == len(systems):
        raise AacError("--name gives one row two names, or two rows one name")
    return named


def _table(systems: dict[str, System], wanted: Sequence[str], pattern: str | None) -> Table:
    runs = [run for system in systems.values() for run in system.runs]
    first, notes = runs[0].decoding, _cautions(systems)
    for run in runs[1:]:
        require_pairable(first, run.decoding)
    if not (baseline := _find(pattern, list(systems.values())) if pattern else None):
        baseline = next(iter(systems.values()))
        notes += [f"The baseline {pattern} has no scores on this set, so the first row stands in."] if pattern else []
    metrics, clips = _choose_metrics(runs, wanted), len(first.names)
    scored = {(run.name, name): run.decoding.metric(name) for run in runs for name in metrics}

    def by_seed(seeds: list[list[Run]], name: str) -> list[Metric]:
        return [average([scored[run.name, name] for run in seed]) for seed in seeds]

    rows = []
    usual, own = differing([system.settings for system in systems.values()], baseline.settings)
    for (title, system), settings in zip(systems.items(), own, strict=True):
        paired = None if system is baseline else system.seeds_in_order_of(baseline)
        members = len((system if len(system.seeds) == 1 else baseline).settings.members) or 1
        scores = {}
        for name in metrics:
            ours, theirs = by_seed(paired or system.seeds, name), by_seed(baseline.seeds, name)
            values = [metric.value for metric in ours]
            change = None if system is baseline else difference_over_seeds(ours, theirs, clips, bool(paired), members)
            spread = statistics.stdev(values) if len(values) > 1 else None
            scores[name] = Score(statistics.fmean(values), spread, values, change)
        folders, complete = [str(run.decoding.folder) for run in system.runs], system.settings.complete
        rows.append(
            Row(title, folders, len(system.seeds), system is baseline, bool(paired), settings, complete, scores)
        )
    return Table(first.set, clips, metrics, usual, rows, notes)


def _choose_metrics(runs: Sequence[Run], wanted: Sequence[str]) -> list[str]:
    present = list(dict.fromkeys(name for run in runs for name in run.decoding.metric_names))
    lacking = {name: [run.name for run in runs if name not in run.decoding.metric_names] for name in present}
    where = runs[0].decoding.set
    if wanted:
        names = [full for name in wanted for full in ([name] if name in present else resolve_names([name]))]
        for name in names:
            if without := lacking.get(name, [run.name for run in runs]):
                raise AacError(f"{where}: {label(name)} was not computed for {listing(without)}. Stage 12 can add it")
        return list(dict.fromkeys(names))
    if not (common := [name for name in present if not lacking[name]]):
        raise AacError(f"{where}: no metric was computed for all of {listing(run.name for run in runs)}")
    for name in _HEADLINES:
        if lacking.get(name):
            logger.warning("%s: %s is left out, since %s lack it", where, label(name), listing(lacking[name], 3))
    return ([name for name in _HEADLINES if name in common] or common)[:_MOST_METRICS]


def _cautions(systems: dict[str, System]) -> list[str]:
    notes = []
    for name, system in systems.items():
        if len({run.decoding.work for run in system.runs}) > 1:
            notes.append(f"{name} has seeds from several work folders, whose training data were not compared.")
        if len(system.seeds) > 1 and system.seeds[0][0].shares_training(system.seeds[1][0]):
            notes.append(f"{name} has several seeds of decoding, but one of training.")
    tokenizers = {run.decoding.scores["tokenizer"].partition(",")[0] for s in systems.values() for run in s.runs}
    if len(tokenizers) > 1:
        notes.append(f"The runs were scored with different tokenizers: {' and '.join(sorted(tokenizers))}.")
    return notes
