"""The metrics by name, and which of them this machine can compute."""

from collections.abc import Iterable, Mapping

from espnet2_aac.errors import AacError, closest
from espnet2_aac.metrics import fense, java

# aac-metrics' names, and ours for people.
LABELS = {
    "bleu_1": "BLEU-1",
    "bleu_2": "BLEU-2",
    "bleu_3": "BLEU-3",
    "bleu_4": "BLEU-4",
    "rouge_l": "ROUGE-L",
    "meteor": "METEOR",
    "cider_d": "CIDEr-D",
    "spice": "SPICE",
    "spider": "SPIDEr",
    "spider_fl": "SPIDEr-FL",
    "fense": "FENSE",
    "fer": "Fluency error rate",
    "vocab.cands": "Vocabulary",
    # Ours, which show what chasing a metric does to captions.
    "dangling": "Captions that dangle",
    "top_trigram": "Most common 3-gram",
}
OUR_OWN = ("dangling", "top_trigram")
_ALIASES = {"bleu": ["bleu_1", "bleu_2", "bleu_3", "bleu_4"], "vocab": ["vocab.cands"], "cider": ["cider_d"]}


def resolve_names(names: Iterable[str]) -> list[str]:
    wanted = [full for name in names for key in [name.lower().replace("-", "_")] for full in _ALIASES.get(key, [key])]
    for name in wanted:
        if name not in LABELS:
            raise AacError(f"unknown metric {name!r}{closest(name, LABELS)}. Known: {', '.join(LABELS)}")
    return [name for name in LABELS if name in wanted]


def obstacles() -> dict[str, str]:
    """The metrics that cannot be computed here, each with the reason and the command that mends it."""
    found = java.find_java()
    spice = java.obstacle(found, java.TOKENIZER_JAR, java.SPICE_JAR, *java.CORENLP_JARS)
    detector = fense.detector_obstacle()
    reasons = {
        "meteor": java.obstacle(found, java.TOKENIZER_JAR, java.METEOR_JAR),
        "spice": spice,
        "spider": spice,
        "spider_fl": spice or detector,
        "fense": detector or fense.sentence_model_obstacle(),
        "fer": detector,
    }
    return {name: reason for name, reason in reasons.items() if reason}


def require_available(names: Iterable[str]) -> None:
    blocked = obstacles()
    if problems := [f"{LABELS[name]} cannot be computed: {blocked[name]}" for name in names if name in blocked]:
        raise AacError("\n".join(problems))


def by_reason(reasons: Mapping[str, str]) -> dict[str, str]:
    """From metrics and their reasons to each reason and its metrics' labels."""
    return {
        reason: ", ".join(LABELS[name] for name in reasons if reasons[name] == reason) for reason in reasons.values()
    }


def label(name: str) -> str:
    if name in LABELS:
        return LABELS[name]
    measure, _, kind = name.partition(".")
    return {"sound_f1": "Sound F1", "sounds_right": "All sounds right"}[measure] + (
        f", {kind.replace('_', ' ')}" if kind else ""
    )


def scale(name: str) -> int:
    """Scores are shown in percent, as papers print them. A vocabulary is a count."""
    return 1 if name == "vocab.cands" else 100


def shown(name: str, value: float, sign: str = "") -> str:
    return f"{scale(name) * value:{sign}z.{0 if scale(name) == 1 else 1}f}"
