"""Names the files that make up each kind of model on the hub. Such a list is a function, called a layout.

The libraries can load by name, but then they ask the hub again on every load, and offline they take a file
that is not cached for one that does not exist: a tokenizer comes out blank and a module gets default settings.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

type Choice = str | tuple[str, ...]  # one file, or several that go together
type Layout = Callable[["Selection"], object]

_VOCABULARIES: tuple[Choice, ...] = (
    "tokenizer.json",
    "vocab.txt",
    ("vocab.json", "merges.txt"),
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "tokenizer.model",
)
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SENTENCE_CONFIGS = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# The modules of sentence-transformers whose files are known here.
SENTENCE_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")


class Selection(ABC):
    """Collects the files that a layout picks from one repository."""

    @abstractmethod
    def need(self, *choices: Choice, folder: str = "") -> Choice:
        """Pick the first of these choices that the repository has, and return it. It must have one."""

    @abstractmethod
    def optional(self, *choices: str, folder: str = "", usual: bool = False) -> None:
        """Pick the first of these files that the repository has, if it has any.

        `usual` says that nearly every such repository has one, so a cached copy without it is likely incomplete.
        """

    @abstractmethod
    def read(self, name: str, folder: str = "") -> Any:
        """Pick a small JSON file, and return its content."""


def tokenizer(files: Selection, folder: str = "") -> None:
    """Pick a tokenizer's vocabulary and settings."""
    files.need(*_VOCABULARIES, folder=folder)
    for name in "config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json":
        files.optional(name, folder=folder)


def config_and_tokenizer(files: Selection, folder: str = "") -> None:
    """Pick a text model's config and tokenizer, without its weights."""
    files.need("config.json", folder=folder)
    tokenizer(files, folder)


def text_model(files: Selection, folder: str = "") -> None:
    """Pick a text model's config, tokenizer and weights."""
    config_and_tokenizer(files, folder)
    _weights(files, folder)


def audio_model(files: Selection) -> None:
    """Pick an audio model's config, feature extractor and weights."""
    files.need("config.json")
    files.need("preprocessor_config.json", "processor_config.json")
    _weights(files, "")


def sentence_model(files: Selection) -> None:
    """Pick the files of each module of a sentence-transformers model."""
    for module in files.read("modules.json"):
        kind, folder = module_kind(module), module["path"]
        if kind == "Transformer":
            text_model(files, folder)
            files.optional("tokenizer_config.json", folder=folder, usual=True)
            files.optional(*_SENTENCE_CONFIGS, folder=folder, usual=True)
        elif kind == "Pooling":
            files.need("config.json", folder=folder)
        elif kind == "Dense":
            files.need("config.json", folder=folder)
            _weights(files, folder)
        elif kind == "Normalize":
            files.optional("config.json", folder=folder)
    files.optional("config_sentence_transformers.json")


def module_kind(module: dict[str, str]) -> str:
    """Return the class name, such as `Pooling`, of an entry in a sentence model's `modules.json`."""
    return module["type"].rpartition(".")[2]


def _weights(files: Selection, folder: str) -> None:
    """Pick a model's weights, with all their shards."""
    if (name := str(files.need(*_WEIGHTS, folder=folder))).endswith(".json"):
        for shard in sorted(set(files.read(name, folder)["weight_map"].values())):
            files.need(shard, folder=folder)
