"""The settings that a decoding's scores depend on, as flat keys such as `finetune.optim_conf.lr`.

Which settings set each system apart, under the shortest names that still tell them from all others.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from espnet2_aac.data.formats import Record, parse_json
from espnet2_aac.reports.stored import StoredDecoding

_NO_EFFECT = re.compile(
    r"version|workdir|(inference_)?tag|test_sets|metrics|ngpu|other_encoder_args|submission_.*|inference\.batch_size"
    r"|.*\.(num_workers|log_interval|valid_batch_size|use_tensorboard|use_matplotlib|use_wandb|wandb_.*)"
)
_DECODING = re.compile(r"inference\..*|inference_aac_model|ensemble_tags")
_UNUSED_BY = {
    "beam": re.compile(r"inference\.((sample_conf|rerank_conf|embedder|fluency).*|tune_rerank|seed)"),
    "sample": re.compile(r"inference\.beam_conf.*"),
}
_WEIGHT = "inference.rerank_conf."


@dataclass(frozen=True)
class Settings:
    stored: Record
    knows_training: bool = True
    knows_decoding: bool = True
    lists_all: bool = True  # a key that is absent was not set, and is not just newer than the run

    @property
    def complete(self) -> bool:
        return self.knows_decoding and (self.knows_training or not self.trained_here)

    @property
    def members(self) -> list[str]:
        tags = self.stored.get("ensemble_tags") or []
        return tags.split() if isinstance(tags, str) else list(tags)

    @property
    def trained_here(self) -> bool:
        """An ensemble or an imported model owes nothing to its own experiment's training settings."""
        model = self.stored.get("inference_aac_model")
        return not self.members and (not model or (model.endswith(".pth") and "/" not in model))

    def applies(self, key: str) -> bool:
        """Whether the setting is known, and has an effect on this run."""
        unused = _UNUSED_BY.get(self.stored.get("inference.method", ""))
        if _NO_EFFECT.fullmatch(key) or (unused and unused.fullmatch(key)):
            return False
        return (self.lists_all or key in self.stored) and (self.trained_here or bool(_DECODING.fullmatch(key)))

    def value(self, key: str) -> Any:
        """All ways to leave a setting out give the same."""
        if (value := self.stored.get(key)) not in (None, "", []):
            return value
        return 0 if key.startswith(_WEIGHT) else None

    def effective(self, *, seeds: bool, decoding: bool = True) -> Record:
        """The settings that are set and have an effect."""
        return {
            key: self.value(key)
            for key in self.stored
            if self.applies(key) and self.value(key) != Settings({}).value(key)
            if (seeds or not is_seed(key)) and (decoding or not _DECODING.fullmatch(key))
        }


def is_seed(key: str) -> bool:
    return re.split(r"[._]", key)[-1] == "seed"


def read_settings(decoding: StoredDecoding) -> Settings:
    system = decoding.scores["system"]
    return Settings(system["settings"]) if "settings" in system else _vouched_for(decoding)


def _vouched_for(decoding: StoredDecoding) -> Settings:
    """The first release stored only an experiment's last call, which may have been for another model or decoding."""
    system, folder = decoding.scores["system"], decoding.experiment
    plan = _read(folder / "experiment.json")
    own = {"inference.method": system["method"], "inference.tune_rerank": bool(system["tuning"])}
    if not system["tuning"]:
        own |= {_WEIGHT + name: weight for name, weight in system["weights"].items()}

    same_tag = plan.get("inference_tag") == decoding.inference_tag and decoding.set in plan.get("test_sets", ())
    knows_decoding = same_tag and all(plan.get(k) == v for k, v in own.items() if Settings(own).applies(k))
    as_planned = all(
        plan.get(f"{phase}.{key}", value) == value
        for phase in ("pretrain", "finetune")
        for key, value in _read(folder / phase / "settings.json").items()
    )
    is_its_model = _read(folder / "finetune" / "summary.json").get("digest") == system["model"]
    if is_its_model:
        own["inference_aac_model"] = ""
    elif not plan.get("inference_aac_model"):
        knows_decoding = False  # the call names the experiment's model, and these scores are another's
    knows_training = bool(plan) and as_planned and is_its_model
    known = {k: v for k, v in plan.items() if (knows_decoding if _DECODING.fullmatch(k) else knows_training)}
    return Settings(known | own, knows_training, knows_decoding, lists_all=False)


def _read(path: Path) -> Record:
    return dict(_leaves(parse_json(path.read_bytes(), path), ())) if path.exists() else {}


def _leaves(node: Any, route: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """The trainer's keys lie a level deeper in the file than in a config."""
    if not isinstance(node, dict):
        yield ".".join(part for part in route if part != "trainer"), node
        return
    for key, child in node.items():
        yield from _leaves(child, (*route, key))


def differing(systems: Sequence[Settings], baseline: Settings) -> tuple[Record, list[Record]]:
    """The commonest value of each setting that differs, and for each system the values that are not that one."""
    keys = [key for key in dict.fromkeys(key for settings in systems for key in settings.stored) if not is_seed(key)]
    columns = {key: {row: s.value(key) for row, s in enumerate(systems) if s.applies(key)} for key in keys}
    columns = _phases_joined({key: column for key, column in columns.items() if column})
    first = next(row for row, settings in enumerate(systems) if settings is baseline)
    usual: Record = {}
    own: list[Record] = [{} for _ in systems]
    for key, column in columns.items():
        values = [column[row] for row in sorted(column, key=lambda row: row != first)]  # the baseline's wins a tie
        if values.count(common := max(values, key=values.count)) < len(values):
            usual[name := _shortest(key, list(columns))] = common
            for row, value in column.items():
                if value != common:
                    own[row][name] = value
    return usual, own


def worded(settings: Record) -> str:
    return ", ".join(f"{key} {_value(value)}" for key, value in settings.items())


def _phases_joined(columns: dict[str, dict[int, Any]]) -> dict[str, dict[int, Any]]:
    """A setting that is always the same in pre-training and fine-tuning is one setting."""
    joined = {}
    for key, column in columns.items():
        phase, _, rest = key.partition(".")
        is_shared = phase in ("pretrain", "finetune") and columns.get(f"pretrain.{rest}") == columns.get(
            f"finetune.{rest}"
        )
        joined[rest if is_shared and rest not in columns else key] = column
    return joined


def _shortest(key: str, keys: Sequence[str]) -> str:
    parts = key.split(".")
    endings = [".".join(parts[start:]) for start in reversed(range(len(parts)))]
    if parts[-2:-1] == ["rerank_conf"]:
        del endings[0]  # "decoder 1" would not say that it is a weight
    return next((e for e in endings if not any(f".{k}".endswith(f".{e}") for k in keys if k != key)), key)


def _value(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_value, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
