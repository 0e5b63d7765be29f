"""Writes the README that describes a packed model on the Hugging Face hub."""

from collections.abc import Iterator, Mapping, Sequence

import yaml

from espnet2_aac.config.model import NO_AUDIO
from espnet2_aac.data.formats import Record
from espnet2_aac.metrics.catalog import label
from espnet2_aac.model_io.card import ModelCard
from espnet2_aac.model_io.plug_ins import plug_ins
from espnet2_aac.reports.statement import training_data
from espnet2_aac.reports.tables import escaped, score_table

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


def hub_readme(
    tag: str, cards: list[ModelCard], scores: Mapping[str, Record | None], heading: str, notes: Sequence[str]
) -> str:
    """Return the README's text.

    Args:
        tag: the model's name.
        cards: the card of the model, or of each member of an ensemble.
        scores: each test set's scores, or None where it was not scored.
        heading: the title of the last section.
        notes: the sentences of that section, beside those that the scores bring.
    """
    scored = {name: record for name, record in scores.items() if record}
    notes = [*notes, *(note for r in scored.values() for note in r["system"]["cautions"] + r["system"]["departures"])]
    data = [escaped(f"- {phase.name}: {training_data(phase)}") for card in cards for phase in card.history]
    sections = [
        f"---\n{yaml.safe_dump(_metadata(tag, scored), sort_keys=False)}---",
        f"# {escaped(tag)}\n\nAn audio captioning model for the toolkit espnet2_aac.",
        "## Use",
        *_usage(cards),
        "## Data",
        "\n".join(dict.fromkeys(data)) or "The model does not record its training data.",
        "## Scores",
        *(f"### {escaped(name)}\n\n{score_table(r) if r else 'Not scored.'}" for name, r in scores.items()),
        f"## {heading}",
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
