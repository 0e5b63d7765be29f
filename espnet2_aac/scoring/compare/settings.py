"""The settings that a decoding's scores depend on, as flat keys such as `finetune.optim_conf.lr`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from espnet2_aac.fileio.formats import Record, parse_json
from espnet2_aac.scoring.stored import StoredDecoding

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
