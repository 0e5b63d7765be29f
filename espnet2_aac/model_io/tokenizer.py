"""The tokenizer of captions, which a model stores as one `tokenizer.json`."""

from collections.abc import Iterable, Sequence
from typing import Self

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from espnet2_aac.config.model import Vocabulary
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.pretrained import Asset, hub_layouts
from espnet2_aac.pretrained.hub import fetch, hub_asset, load_tokenizer


def tokenizer_asset(source: str) -> Asset:
    """Describe the download that a pretrained tokenizer needs."""
    return hub_asset(source, hub_layouts.tokenizer)


class CaptionTokenizer:
    """Turns captions into the decoder's targets, and tokens back into text.

    Args:
        definition: The content of a `tokenizer.json`.
        eos_id: The token that ends a caption.
        pad_id: The padding token.
    """

    def __init__(self, definition: str, eos_id: int, pad_id: int) -> None:
        self.definition, self.eos_id, self.pad_id = definition, eos_id, pad_id
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.vocab_size: int = self._tokenizer.get_vocab_size()

    @classmethod
    def parse(cls, data: bytes, vocabulary: Vocabulary, where: object) -> Self:
        """Read a stored `tokenizer.json`, and check that its tokens fit the model's vocabulary."""
        try:
            tokenizer = cls(data.decode(), vocabulary.eos_id, vocabulary.pad_id)
        except Exception as error:  # tokenizers raises nothing more specific
            raise AacError(f"{where}: the tokenizer is damaged ({first_line(error)})") from error
        if tokenizer.vocab_size > vocabulary.size:
            raise AacError(f"{where}: the tokenizer has {tokenizer.vocab_size} tokens, and the model {vocabulary.size}")
        return tokenizer

    @classmethod
    def learn(cls, captions: Iterable[str], vocab_size: int) -> Self:
        """Train a byte-level BPE on captions, with BART's special ids. It can spell words that it has not seen."""
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=["<s>", "<pad>", "</s>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(map(normalize_caption, captions), trainer)
        return cls(tokenizer.to_str(), eos_id=2, pad_id=1)

    @classmethod
    def from_pretrained(cls, source: str) -> Self:
        """Load the tokenizer of a transformers model from a hub id or a folder."""
        loaded = load_tokenizer(fetch(source, hub_layouts.tokenizer), source)
        if (eos_id := loaded.eos_token_id) is None:
            raise AacError(f"{source}: the tokenizer needs an end token")
        pad_id = eos_id if loaded.pad_token_id is None else loaded.pad_token_id  # lengths tell the two apart
        return cls(loaded.backend_tokenizer.to_str(), eos_id, pad_id)

    def vocabulary(self) -> dict[str, int]:
        """Return the id of each token."""
        return self._tokenizer.get_vocab()

    def encode(self, caption: str) -> list[int]:
        """Normalise a caption and return its tokens, with no BOS and no leading space, followed by EOS."""
        return [*self._tokenizer.encode(normalize_caption(caption), add_special_tokens=False).ids, self.eos_id]

    def decode(self, tokens: Sequence[int]) -> str:
        """Turn tokens into text, leaving out the special ones."""
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True)
