"""Lists the metrics by name, says which of them this machine can compute, and formats their scores."""

from collections.abc import Iterable, Mapping

from espnet2_aac.errors import AacError, closest
from espnet2_aac.metrics import AbsMetric, cider, fense, overlap, phrases, sounds, spice

# The metrics that DCASE reports, under aac-metrics' names and in the order of our tables.
STANDARD = (
    *map(overlap.Bleu, (1, 2, 3, 4)),
    overlap.RougeL(),
    overlap.Meteor(),
    cider.CiderDMetric(),
    spice.Spice(),
    spice.Spider(),
    fense.SpiderFl(),
    fense.Fense(),
    fense.FluencyErrorRate(),
    phrases.VocabularySize(),
)
METRICS = {metric.name: metric for metric in (*STANDARD, phrases.Dangling(), phrases.TopTrigram())}
NOT_ASKED = "not asked for"  # under `not_computed`, where other metrics were named

_ALIASES = {"bleu": ["bleu_1", "bleu_2", "bleu_3", "bleu_4"], "vocab": ["vocab.cands"], "cider": ["cider_d"]}


def find(name: str) -> AbsMetric:
    """Return the metric whose scores are stored under `name`."""
    return METRICS.get(name) or sounds.find(name)


def resolve_names(names: Iterable[str]) -> list[str]:
    """Turn what a user typed, such as `CIDEr` or `bleu`, into metric names in the order of our tables.

    Raises:
        AacError: if a name is unknown.
    """
    keys = [name.lower().replace("-", "_") for name in names]
    wanted = [name for key in keys for name in _ALIASES.get(key, [key])]
    for name in wanted:
        if name not in METRICS:
            raise AacError(f"unknown metric {name!r}{closest(name, METRICS)}. Known: {', '.join(METRICS)}")
    return [name for name in METRICS if name in wanted]


def obstacles() -> dict[str, str]:
    """Return the metrics that this machine cannot compute, each with the reason and the command that mends it."""
    return {name: reason for name, metric in METRICS.items() if (reason := metric.obstacle())}


def require_computed(names: Iterable[str], not_computed: Mapping[str, str]) -> None:
    """Raise an `AacError` that gives the reason for each of the named metrics that is in `not_computed`."""
    if failed := [name for name in names if name in not_computed]:
        raise AacError("\n".join(f"{label(name)} cannot be computed: {not_computed[name]}" for name in failed))


def by_reason(reasons: Mapping[str, str]) -> dict[str, str]:
    """Group missing metrics by their reason: map each reason to its metrics' labels, joined by commas."""
    return {reason: ", ".join(label(n) for n in reasons if reasons[n] == reason) for reason in reasons.values()}


def label(name: str) -> str:
    """Return the name that tables show for a metric, such as `CIDEr-D` for `cider_d`."""
    return find(name).label


def shown(name: str, value: float, sign: str = "") -> str:
    """Format a score as papers print it: in percent, or as a whole number if it is a count. `sign` may be `+`."""
    return f"{value:{sign}z.0f}" if find(name).is_count else f"{100 * value:{sign}z.1f}"
