"""The clips of training and validation, and how one is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from espnet2_aac.errors import AacError
from espnet2_aac.features.audio import read_mixtures
from espnet2_aac.features.workspace import Workspace
from espnet2_aac.fileio.ark import read_matrix
from espnet2_aac.fileio.audio import read_audio
from espnet2_aac.fileio.datadir import read_captions
from espnet2_aac.mixup.audio import mix_waves
from espnet2_aac.mixup.mixups import is_mixup_dir, read_source_set


@dataclass(frozen=True)
class Example:
    id: str
    captions: tuple[str, ...]
    digest: str  # of its audio
    features: str | None = None  # an ark location, or else
    audio: tuple[Path, ...] = ()  # one file, or the two of a mix-up

    def read(self, sample_rate: int, rng: np.random.Generator | None) -> dict[str, Any]:
        """`speech` and `text`. With `rng`, as in training: one caption, and a fresh mixture."""
        if self.features is not None:
            speech = read_matrix(self.features)
        else:
            speech, *other = (read_audio(path, sample_rate) for path in self.audio)
            if other:
                speech = mix_waves(speech, other[0], rng or np.random.default_rng(0))
        text = self.captions if rng is None else (self.captions[rng.integers(len(self.captions))],)
        return {"speech": speech, "text": text}


def collect_examples(workspace: Workspace, sets: Sequence[str]) -> list[Example]:
    """Raises unless all that the sets need has been dumped, with the workspace's settings."""
    examples = [example for name in sets for example in _examples_of(workspace, name)]
    captions = (caption for example in examples for caption in example.captions)
    if workspace.config.embedder is not None and (missing := workspace.embeddings.missing(captions)):
        raise AacError(
            f"{workspace.embeddings.folder}: {len(missing)} captions are not embedded, such as {missing[0]!r}. "
            "Run stage 5 (7 for mix-ups) first"
        )
    return examples


def _examples_of(workspace: Workspace, name: str) -> list[Example]:
    data = workspace.data(name)
    captions = {key: tuple(texts) for key, texts in read_captions(data).items()}
    if not captions:
        raise AacError(f"{data}: no captions to train or validate on. Has stage 2 (6 for mix-ups) run?")
    if workspace.config.feats_type == "dumped":
        clips, locations = workspace.audio(name).clips, workspace.existing_features(name).locations()
        return [Example(key, captions[key], clip.digest, features=locations[key]) for key, clip in clips.items()]
    if is_mixup_dir(data):
        mixtures = read_mixtures(data, workspace.audio(read_source_set(data)).clips)
        return [Example(key, captions[key], a.digest + b.digest, audio=(a.path, b.path)) for key, a, b in mixtures]
    clips = workspace.audio(name).clips
    return [Example(key, captions[key], clip.digest, audio=(clip.path,)) for key, clip in clips.items()]
