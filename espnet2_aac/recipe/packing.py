"""Stage 13: the model and its way of decoding as one file.

Stage 13: the packed model and its model card, as a folder for `hf upload`.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import yaml

from espnet2_aac.cache.keys import digest, signature
from espnet2_aac.cache.results import WholeResult
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.config import Conf
from espnet2_aac.config.model import NO_AUDIO
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import copy_file, write_text
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError
from espnet2_aac.inference.rerankers import reranking_embedder
from espnet2_aac.metrics.catalog import label
from espnet2_aac.model_io.card import CARD_FILE, ModelCard, parse_card
from espnet2_aac.model_io.files import PACKED_FILE, locate_model, readers
from espnet2_aac.model_io.plug_ins import plug_ins
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.recipe.reranking import CAPTIONS_FILE, RERANK_FILE, Reranker, Reranking
from espnet2_aac.recipe.scoring import Scoring
from espnet2_aac.recipe.statement import heading, of_the_model
from espnet2_aac.reports.tables import escaped, score_table


def refuse_to_replace_input(experiment: Experiment) -> None:
    """Raise if stage 13 would write over a model that this very experiment starts from or decodes."""
    sources = {
        "--pretrained_model": experiment.pretrained_model,
        "--inference_aac_model": experiment.inference_aac_model,
    }
    sources |= {
        f"init_param {part.text}": part.model for phase in experiment.phases for part in phase.config.init_params
    }
    written = {(experiment.folder / name).resolve() for name in (PACKED_FILE, _MODEL)}
    for option, source in sources.items():
        with suppress(AacError):  # a model that cannot be found is reported by stage 1
            source = str(locate_model(source)) if source and Path(source).is_dir() else source
        if source and Path(source).expanduser().resolve() in written:
            raise AacError(
                f"{source}: stage 13 would replace this file, which is the run's own {option}. "
                "Give another --tag, or move the file out of the experiment's folder and name it there"
            )


@dataclass(frozen=True)
class Packing(WholeResult):
    name, stage = "pack", 13
    experiment: Experiment

    @property
    def folder(self) -> Path:
        return self.experiment.folder

    @cached_property
    def stamp(self) -> Stamp:
        override = self.experiment.inference.embedder
        refuse_to_replace_input(self.experiment)
        value = digest(ModelSource(self.experiment).digest, self._inference(), override)
        return Stamp(self.folder, self.name, digest(value, signature(override)) if override else value, (PACKED_FILE,))

    def write(self, device: str) -> None:
        from espnet2_aac.model_io.pack import pack

        members, override = ModelSource(self.experiment).load(), self.experiment.inference.embedder
        cards = [
            replace(card, embedder=card.embedder and reranking_embedder(card.embedder, override))
            for card in (member.card for member in members)
        ]
        members = [replace(member, card=card) for member, card in zip(members, cards, strict=True)]
        pack(members, self._inference(), self.folder / PACKED_FILE)

    def _inference(self) -> Conf:
        """Stage 11's settings, with tuned weights as plain ones."""
        config = self.experiment.inference
        conf = {key: getattr(config, key) for key in ("method", "fluency", "seed", "rerank_conf")}
        conf |= {key: asdict(getattr(config, key)) for key in ("sample_conf", "beam_conf")}
        conf |= {"scorers_conf": config.scorers_conf} if config.scorers_conf else {}
        conf |= {} if config.precision == "fp32" else {"precision": config.precision}
        if config.tune_rerank and config.method == "sample":
            (tuned := Reranking(Reranker(self.experiment), self.experiment.test_sets[0])).require([CAPTIONS_FILE])
            conf["rerank_conf"] = formats.load("ranked", tuned.folder / RERANK_FILE)["weights"]
        return conf


_MODEL, _CARD = f"hub/{PACKED_FILE}", "hub/README.md"
_TASK = "audio-text-to-text"  # the nearest of the hub's
_EXAMPLE = """```python
import numpy as np
from espnet2_aac import Captioner

captioner = Captioner.from_pretrained("."{options})  # a copy of this repository, or its id on the hub
noise = np.random.default_rng(0).normal(0, 0.1, 16000)
print(captioner(noise, 16000)[0].text)  # or captioner("rain.wav")
```

The id also works as `--model` of `espnet2-aac caption`, and as `--pretrained_model` of a recipe."""
_WITHOUT_AUDIO = (
    "It was trained on features that a user computed, and takes no audio. "
    "Give its id to a recipe, as `--inference_aac_model` or `--pretrained_model`."
)


@dataclass(frozen=True)
class Sharing(WholeResult):
    name, stage = "share", 13
    experiment: Experiment

    @property
    def folder(self) -> Path:
        """Not `hub` itself, which holds only what is uploaded."""
        return self.experiment.folder

    @cached_property
    def stamp(self) -> Stamp:
        (packing := Packing(self.experiment)).require()
        return Stamp(self.folder, self.name, digest(packing.stamp.key, self._text), (_MODEL, _CARD))

    def write(self, device: str) -> None:
        copy_file(self.folder / PACKED_FILE, self.folder / _MODEL)
        write_text(self.folder / _CARD, self._text)

    @cached_property
    def _text(self) -> str:
        cards = [parse_card(*read(CARD_FILE)) for read in readers(self.folder / PACKED_FILE)]
        reranker, tag = Reranker(self.experiment), self.experiment.tag
        scored = {}
        for name in self.experiment.scored_sets:
            try:
                scored[name] = Scoring(reranker, name).read()
            except AacError:
                continue  # the card says so
        notes = [
            *of_the_model(reranker),
            *(
                note
                for own in scored.values()
                for note in (*own["system"].get("cautions", ()), *own["system"]["departures"])
            ),
        ]
        sections = [
            f"---\n{yaml.safe_dump(_metadata(tag, scored), sort_keys=False)}---",
            f"# {escaped(tag)}\n\nAn audio captioning model for the toolkit espnet2_aac.",
            "## Use",
            *_usage(cards),
            "## Data",
            "\n".join(dict.fromkeys(line for card in cards for line in _data(card))),
            "## Scores",
            *(
                f"### {escaped(name)}\n\n" + (score_table(scored[name]) if name in scored else "Not scored.")
                for name in self.experiment.scored_sets
            ),
            f"## {heading(self.experiment)}",
            "\n".join(f"- {escaped(note)}" for note in dict.fromkeys(notes)),
        ]
        return "\n\n".join(sections) + "\n"


def _metadata(tag: str, scored: dict[str, Record]) -> Record:
    results = [
        {
            "task": {"type": _TASK, "name": "Audio captioning"},
            "dataset": {"type": name, "name": name},
            "metrics": [
                {"type": key, "name": label(key), "value": record[key]} for key in record["confidence_intervals"]
            ],
        }
        for name, record in scored.items()
    ]
    known = {"library_name": "espnet2_aac", "pipeline_tag": _TASK, "tags": ["audio-captioning"]}
    return known | ({"model-index": [{"name": tag, "results": results}]} if results else {})


def _usage(cards: list[ModelCard]) -> Iterator[str]:
    needed = {name: card.packages.get(name) for card in cards for _, name in plug_ins(card)}
    for name, package in needed.items():
        source = f"the package {package}" if package else "its module, which was part of no installed package"
        yield escaped(f"It needs the plug-in {name}: install {source}.")
    options = ", allow_import=True" * any(":" in name for name in needed)
    if local := next((card.embedder for card in cards if card.embedder and card.embedder.local_files), None):
        yield "Its embedder was read from a folder. Put the path of your copy in place of `FOLDER`."
        options += f", embedder={f'{local.name}=FOLDER'!r}"
    yield _WITHOUT_AUDIO if cards[0].encoder.sample_rate == NO_AUDIO else _EXAMPLE.format(options=options)


def _data(card: ModelCard) -> list[str]:
    return [
        escaped(f"- {phase.name}: {' and '.join([*phase.sets, *[f'{phase.mixups:,} mix-ups'] * bool(phase.mixups)])}")
        for phase in card.history
    ] or ["The model does not record its training data."]
