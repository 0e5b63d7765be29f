"""A DCASE package: for each system its output and its meta YAML, and the report if there is one."""

import logging
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from espnet2_aac.config import Conf
from espnet2_aac.data.atomic import atomic_open
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError
from espnet2_aac.metrics.catalog import LABELS, OUR_OWN
from espnet2_aac.metrics.score import candidates_for

logger = logging.getLogger(__name__)

MAX_SYSTEMS = 4


def _plain(key: str) -> str:
    """Templates spell their keys differently from year to year, so case and punctuation do not count."""
    return re.sub(r"\W|_", "", key.lower())


_METRIC_KEYS = {_plain(name): name for name in LABELS} | {
    "cider": "cider_d",
    "rouge": "rouge_l",
    "vocabulary": "vocab.cands",
    "vocabularysize": "vocab.cands",
    "fluencyerrorrate": "fer",
}
_BARE_TEMPLATE: Conf = {
    "submission": {"label": None, "name": None},
    "system": {"complexity": dict.fromkeys(("learnable_parameters", "frozen_parameters", "total_parameters"))},
    "results": {"development_testing": dict.fromkeys(name for name in LABELS if name not in OUR_OWN)},
}


@dataclass(frozen=True)
class System:
    name: str  # its tag and decoding
    output: Path  # its captions.csv on the submission set
    scores: Record  # on the set that DCASE calls development-testing
    learnable_parameters: int
    frozen_parameters: int


def write_submission(
    path: Path, label: str, systems: Sequence[System], names: Sequence[str], template: Conf | None, report: Path | None
) -> None:
    """`label` is like `Lastname_Institute_task6`; the systems are numbered after it."""
    task = match[0] if (match := re.search(r"task\d+", label)) else "task6"
    files = {f"{task}/{label}.technical_report.pdf": report.read_bytes()} if report else {}
    for number, system in enumerate(systems, 1):
        own = f"{label}_{number}"
        for name, caption in zip(names, candidates_for(names, system.output), strict=True):
            if not caption:
                raise AacError(f"{system.output}: the caption of {name!r} is empty")
        filled: list[str] = []
        meta = _fill(template or _BARE_TEMPLATE, (), own, system, filled)
        logger.info("%s: filled in %s. Any other field is as in the template", own, ", ".join(filled) or "nothing")
        files[f"{task}/{own}/{own}.output.csv"] = system.output.read_bytes()
        files[f"{task}/{own}/{own}.meta.yaml"] = yaml.safe_dump(meta, sort_keys=False, allow_unicode=True).encode()
    with atomic_open(path) as stream, zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def _fill(node: Any, path: tuple[str, ...], label: str, system: System, filled: list[str]) -> Any:
    """A copy of the template with what we know. A score that was not computed replaces its example with null."""
    if isinstance(node, dict):
        return {key: _fill(value, (*path, str(key)), label, system, filled) for key, value in node.items()}
    keys = tuple(map(_plain, path))
    known = {
        "learnableparameters": system.learnable_parameters,
        "trainableparameters": system.learnable_parameters,
        "frozenparameters": system.frozen_parameters,
        "totalparameters": system.learnable_parameters + system.frozen_parameters,
    }
    of_another_split = any(re.search("valid|train", key) for key in keys[:-1])
    if keys in (("submission", "label"), ("label",)):
        node = label
    elif keys == ("submission", "name"):
        node = f"{node} ({system.name})" if node else system.name
    elif keys == ("submission", "abbreviation"):
        node = f"{str(node or '')[:9]}{label[-1]}"  # it ends in the system's number, within ten characters
    elif keys[-1] in known:
        node = known[keys[-1]]
    elif "results" in keys and keys[-1] in _METRIC_KEYS and not of_another_split:
        score = system.scores[name := _METRIC_KEYS[keys[-1]]]
        node = score and round(score, None if name == "vocab.cands" else 4)
    else:
        return node
    filled.append(path[-1])
    return node
