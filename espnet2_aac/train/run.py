"""One phase of training, resolved: all that the trainer is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from espnet2_aac.config.training import TrainConfig
from espnet2_aac.dumps.workspace import Workspace
from espnet2_aac.errors import AacError
from espnet2_aac.mixup.directory import is_mixup_dir
from espnet2_aac.model_io.files import locate_model
from espnet2_aac.train.batches import MIXUPS, EpochPlan, Mixture, check_set_weights
from espnet2_aac.train.examples import Example, check_own_start, collect_examples, start_tokens

if TYPE_CHECKING:
    from espnet2_aac.model_io.tokenizer import CaptionTokenizer
    from espnet2_aac.model_io.trained import TrainedModel
    from espnet2_aac.train.objective import Corpus


@dataclass(frozen=True)
class TrainingRun:
    folder: Path
    workspace: Workspace
    config: TrainConfig
    train_sets: Sequence[str]
    valid_set: str
    start: str | None  # a model that it goes on from
    phase: str = ""  # its name in a recipe

    @cached_property
    def train_examples(self) -> list[Example]:
        if not (own := self.config.own_start_token):
            return collect_examples(self.workspace, self.train_sets)
        check_own_start(own, self._set_names)
        starts = start_tokens(own, self.tokenizer, self.workspace.all_captions([*self.train_sets, self.valid_set]))
        return [
            replace(example, start=starts.get(name, self.tokenizer.eos_id))
            for name, folder in zip(self._set_names, self.train_sets, strict=True)
            for example in collect_examples(self.workspace, [folder])
        ]

    @cached_property
    def valid_examples(self) -> list[Example]:
        return collect_examples(self.workspace, [self.valid_set])

    @cached_property
    def tokenizer(self) -> "CaptionTokenizer":
        return self.workspace.tokenizer.load()

    @cached_property
    def longest_valid_caption(self) -> int:
        """In tokens."""
        return max(len(self.tokenizer.encode(text)) for example in self.valid_examples for text in example.captions)

    @cached_property
    def start_model(self) -> "TrainedModel | None":
        from espnet2_aac.train.starting_weights import load_start

        return load_start(self.start_weights, self.workspace, self.config) if self.start_weights else None

    @property
    def start_weights(self) -> str | None:
        """`start`, or the checkpoint of it that `start_from` names."""
        if not (self.start and (name := self.config.trainer.start_from)):
            return self.start
        folder = locate_model(self.start).parent
        if not (folder / name).is_file():
            present = ", ".join(sorted(path.name for path in folder.glob("*.pth"))) or "none"
            raise AacError(f"start_from: {folder} has no checkpoint {name}. There are: {present}")
        return str(folder / name)

    def take_start_model(self) -> "TrainedModel | None":
        """For its last use, so that it does not stay in memory beside the model that is trained."""
        start, _ = self.start_model, vars(self).pop("start_model")
        return start

    def corpus(self, device: str) -> "Corpus":
        from espnet2_aac.train.objective import Corpus

        embedder, embeddings = self.workspace.embedder, self.workspace.embeddings([*self.train_sets, self.valid_set])
        references = [example.captions for example in self.train_examples]
        vectors = embeddings.vectors() if embeddings else {}
        return Corpus(references, self.tokenizer, device, embedder.load if embedder else None, vectors)

    def plan(self, devices: int) -> EpochPlan:
        clips, options = self.config.epoch_clips or len(self.train_examples), self.config.trainer
        return EpochPlan(clips, options.batch_size, options.accum_grad, devices, self._mixture)

    @property
    def _set_names(self) -> list[str]:
        """As a config knows them."""
        return [MIXUPS if is_mixup_dir(self.workspace.data(name)) else name for name in self.train_sets]

    @cached_property
    def _mixture(self) -> Mixture | None:
        if not (weights := self.config.set_weights):
            return None
        check_set_weights(weights, names := self._set_names)
        sizes = [len(collect_examples(self.workspace, [name])) for name in self.train_sets]
        return Mixture(sizes, [weights[name] for name in names])
