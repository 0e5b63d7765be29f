"""One table for each set: every system's mean and spread over seeds, and its difference from a baseline."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.errors import AacError, closest, listing
from espnet2_aac.fileio.formats import Record
from espnet2_aac.scoring.catalog import label, resolve_names
from espnet2_aac.scoring.compare.differing import differing
from espnet2_aac.scoring.compare.seeds import average, difference_over_seeds
from espnet2_aac.scoring.compare.systems import Run, System, group_runs, read_runs
from espnet2_aac.scoring.statistics import Difference, Metric
from espnet2_aac.scoring.stored import find_decodings, require_pairable

logger = logging.getLogger(__name__)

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
