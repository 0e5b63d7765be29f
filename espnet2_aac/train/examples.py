"""The clips of training and validation, and how one is read.

A start token of its own for a corpus that words its captions otherwise.

It is one of the vocabulary's tokens that no caption uses. So the model keeps its shape, any decoder takes it, and
decoding, which starts with the usual token, speaks like the other sets.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from espnet2_aac.dumps.audio import Audio
from espnet2_aac.dumps.features import Features, JoinedFeatures
from espnet2_aac.dumps.workspace import Workspace
from espnet2_aac.errors import AacError, closest
from espnet2_aac.mixup.audio import mix_waves
from espnet2_aac.mixup.directory import is_mixup_dir

if TYPE_CHECKING:
    from espnet2_aac.model_io.tokenizer import CaptionTokenizer


type Source = Features | JoinedFeatures | Audio


@dataclass(frozen=True)
class Example:
    id: str
    captions: tuple[str, ...]
    digest: str  # of its audio
    source: Source
    mixed_with: Audio | None = None
    start: int | None = None  # the decoder's first token, where sets differ in it

    def read(self, rng: np.random.Generator | None) -> dict[str, Any]:
        """`speech`, `text` and `references`. With `rng`, as in training, one caption and a fresh mixture."""
        speech = self.source.read()
        if self.mixed_with is not None:
            speech = mix_waves(speech, self.mixed_with.read(), rng or np.random.default_rng(0))
        text = self.captions if rng is None else (self.captions[rng.integers(len(self.captions))],)
        return {"speech": speech, "text": text, "references": self.captions, "start": self.start}


def collect_examples(workspace: Workspace, sets: Sequence[str]) -> list[Example]:
    """Raises unless the sets have been dumped, with the workspace's settings."""
    return [example for name in sets for example in _examples_of(workspace, name)]


def _examples_of(workspace: Workspace, name: str) -> list[Example]:
    data = workspace.data(name)
    captions = workspace.captions(name) if data.exists() else {}
    if not captions:
        raise AacError(f"{data}: no captions to train or validate on. Has stage 2 (6 for mix-ups) run?")

    def example(key: str, digest: str, source: Source, mixed_with: Audio | None = None) -> Example:
        if key not in captions:
            raise AacError(f"{data / 'captions'}: has no caption of {key!r}; delete it and run stage 6 again")
        return Example(key, captions[key], digest, source, mixed_with)

    is_raw = workspace.config.feats_type == "raw"
    if is_raw and is_mixup_dir(data):
        mixtures = workspace.mixed(name).items.values()
        return [example(m.id, m.first.digest + m.second.digest, m.first, m.second) for m in mixtures]
    clips, left_out = workspace.audio(name).clips, workspace.left_out.get(name, {})
    sources = workspace.features(name).features if workspace.config.feats_type == "dumped" else clips
    return [example(key, clip.digest, sources[key]) for key, clip in clips.items() if key not in left_out]


def check_own_start(names: Collection[str], sets: Collection[str]) -> None:
    for name in names:
        if name not in sets:
            raise AacError(
                f"own_start_token: {name!r} is not trained on{closest(name, sets)}. These are: {', '.join(sets)}"
            )


def start_tokens(names: Sequence[str], tokenizer: "CaptionTokenizer", captions: Iterable[str]) -> dict[str, int]:
    used = {tokenizer.eos_id, tokenizer.pad_id}.union(*map(tokenizer.encode, captions))
    free = [token for token in reversed(range(tokenizer.vocab_size)) if token not in used]
    if len(free) < len(names):
        raise AacError(f"own_start_token: the tokenizer has only {len(free)} tokens that no caption uses")
    return dict(zip(names, free, strict=False))
