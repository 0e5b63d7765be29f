"""The pretrained parts that a config names, each loaded once and described on disk.

Later stages read these records instead of the originals. So they need no network, and a command that only checks
whether its output is current need not import torch.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from espnet2_aac.cache.keys import code_digest, digest, file_digest, signature
from espnet2_aac.cache.results import Piece, Result
from espnet2_aac.config import Conf
from espnet2_aac.config.model import Vocabulary, streams_of
from espnet2_aac.config.training import LEARNED_TOKENIZER, TokenizerConf
from espnet2_aac.config.validation import build
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import write_bytes, write_text
from espnet2_aac.data.formats import Record
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError, NotMadeYet
from espnet2_aac.model import DECODERS
from espnet2_aac.model_io.card import ENCODER_FILE, TOKENIZER_FILE, EmbedderCard, EncoderCard
from espnet2_aac.model_io.files import model_asset, model_digest
from espnet2_aac.pretrained import Asset
from espnet2_aac.text_models import EMBEDDERS, Embedder

if TYPE_CHECKING:
    from espnet2_aac.encoders.base import AudioEncoder
    from espnet2_aac.model_io.tokenizer import CaptionTokenizer


_RECORD = "component.json"
_PROBE = "a dog barks while rain falls on a roof"


@dataclass(frozen=True)
class Part(Result):
    root: Path
    component: str
    conf: Conf

    @property
    @abstractmethod
    def key(self) -> str: ...

    @abstractmethod
    def assets(self) -> list[Asset]:
        """What has to be fetched before it is made."""

    @abstractmethod
    def describe(self) -> Record:
        """Load it, write its files, and return its record."""

    @property
    def folder(self) -> Path:
        return self.root / f"{self.name}-{self.key}"

    @property
    def lock(self) -> Path:
        return self.root / f".{self.name}-{self.key}.lock"

    def is_current(self) -> bool:
        record = formats.load_if_whole("component", self.folder / _RECORD)
        return record is not None and self.has_its_files(record)

    def has_its_files(self, record: Record) -> bool:
        return True

    def make(self, piece: Piece, device: str) -> None:
        formats.save("component", self.folder / _RECORD, self.describe())

    @cached_property
    def record(self) -> Record:
        if not self.is_current():
            raise NotMadeYet(f"{self.folder}: missing or damaged", 3)
        return formats.load("component", self.folder / _RECORD)


class EncoderPart(Part):
    name = "encoder"

    @cached_property
    def key(self) -> str:
        if len(streams := streams_of(self.component, self.conf)) > 1:
            return digest([EncoderPart(self.root, own.encoder, own.encoder_conf).key for own in streams])
        return digest(self.component, signature(self.conf), code_digest(ENCODERS, self.component))

    @cached_property
    def card(self) -> EncoderCard:
        return build(EncoderCard, self.record, str(self.folder / _RECORD))

    def assets(self) -> list[Asset]:
        return ENCODERS.assets(self.component, self.conf)

    def has_its_files(self, record: Record) -> bool:
        return (self.folder / ENCODER_FILE).exists()

    def describe(self) -> Record:
        from espnet2_aac.encoders.base import build_encoder, has_random_weights
        from espnet2_aac.model_io.encoder import describe_encoder
        from espnet2_aac.pretrained.weights import state_to_bytes

        encoder = build_encoder(self.component, self.conf)
        write_bytes(self.folder / ENCODER_FILE, state_to_bytes(encoder.state_dict()))
        card = describe_encoder(self.component, self.conf, encoder)
        return asdict(replace(card, untrained=has_random_weights(self.component, self.conf, encoder)))

    def weights(self) -> bytes:
        """Checked against their digest."""
        from espnet2_aac.model_io.encoder import encoder_state

        card, path = self.card, self.folder / ENCODER_FILE
        try:
            encoder_state(card, data := path.read_bytes(), path)
        except AacError as error:
            (self.folder / _RECORD).unlink(missing_ok=True)
            raise AacError(f"{error}. Run the same command again, which loads the encoder anew") from error
        return data

    def load(self, device: str) -> "AudioEncoder":
        from espnet2_aac.model_io.encoder import restore_encoder
        from espnet2_aac.pretrained.weights import state_from_bytes

        return restore_encoder(self.card, state_from_bytes(self.weights(), self.folder), self.folder).to(device)


@dataclass(frozen=True)
class ExtractedPart(EncoderPart):
    """Stands for whatever made a user's features. Only the data knows their size."""

    size: Callable[[], int]

    @cached_property
    def key(self) -> str:
        return digest(self.component, self._full_conf)

    def assets(self) -> list[Asset]:
        return []

    def is_current(self) -> bool:
        with suppress(AacError):  # stage 2 has yet to write or to mend the data
            return super().is_current()
        return False

    def describe(self) -> Record:
        from espnet2_aac.encoders.base import build_encoder
        from espnet2_aac.model_io.encoder import encoder_digest
        from espnet2_aac.pretrained.weights import state_to_bytes

        name, conf = self.component, self._full_conf
        if (encoder := build_encoder(name, conf)).bands < 1:
            raise AacError("encoder_conf: bands must be above 0")
        write_bytes(self.folder / ENCODER_FILE, state_to_bytes({}))
        sizes = encoder.sample_rate, encoder.bands, encoder.output_size()
        return asdict(EncoderCard(name, conf, *sizes, 1, 0, encoder_digest(name, conf, {})))

    @cached_property
    def _full_conf(self) -> Conf:
        return {"size": self.size()} | self.conf


class EmbedderPart(Part):
    name = "embedder"

    @cached_property
    def key(self) -> str:
        return digest(self.component, signature(self.conf), code_digest(EMBEDDERS, self.component))

    @property
    def card(self) -> EmbedderCard:
        return EmbedderCard(self.component, self.conf, len(self.record["probe"]))

    def assets(self) -> list[Asset]:
        return EMBEDDERS.assets(self.component, self.conf, 1)

    def describe(self) -> Record:
        return {"probe": np.asarray(EMBEDDERS.build(self.component, self.conf, "cpu")([_PROBE]))[0].tolist()}

    def load(self, device: str, precision: str = "fp32") -> Embedder:
        """Refuses a model that has changed behind its name, whose vectors would not match the cached ones."""
        from espnet2_aac.model.precision import Arithmetic

        embed = EMBEDDERS.build(self.component, self.conf, device)
        probe, known = np.asarray(embed([_PROBE]))[0], np.array(self.record["probe"])
        if known.shape != probe.shape or np.linalg.norm(known - probe) > 0.02 * np.linalg.norm(known):
            raise AacError(
                f"the embedder {self.component!r} no longer gives the vectors that it gave before. Name the "
                f"old model's folder, or delete {self.folder} and dump/embeddings/*-{self.key}*"
            )
        return Arithmetic(precision, device, packs=False).wrap(embed)


class DecoderPart(Part):
    """Settles, once for a work folder, the settings that a model stores of its decoder, such as a base's revision."""

    name = "decoder"

    @cached_property
    def key(self) -> str:
        return digest(self.component, signature(self.conf), code_digest(DECODERS, self.component))

    def assets(self) -> list[Asset]:
        return DECODERS.assets(self.component, self.conf, 2)

    def describe(self) -> Record:
        return {"conf": getattr(DECODERS.get_class(self.component), "portable_conf", dict)(self.conf)}


@dataclass(frozen=True)
class TokenizerPart(Part):
    """One that is learned comes from `captions`, or else with the model that training starts from."""

    name = "tokenizer"
    captions: Callable[[], Iterable[str]]
    start: str

    @property
    def needs_captions(self) -> bool:
        return self.component == LEARNED_TOKENIZER and not self.start

    @cached_property
    def key(self) -> str:
        if self.component != LEARNED_TOKENIZER:
            return digest(signature(self.component))
        return digest(self.conf, sorted(self.captions())) if self.needs_captions else model_digest(self.start)

    @property
    def file(self) -> Path:
        _ = self.record  # for its check
        return self.folder / TOKENIZER_FILE

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.record["vocab_size"], self.record["eos_id"], self.record["pad_id"])

    def assets(self) -> list[Asset]:
        from espnet2_aac.model_io.tokenizer import tokenizer_asset

        if self.component != LEARNED_TOKENIZER:
            return [tokenizer_asset(self.component)]
        return [model_asset(self.start)] if self.start else []

    def has_its_files(self, record: Record) -> bool:
        path = self.folder / TOKENIZER_FILE
        return path.exists() and record.get("digest") in (None, file_digest(path))

    def describe(self) -> Record:
        from espnet2_aac.model_io.tokenizer import CaptionTokenizer

        if self.needs_captions:
            tokenizer = CaptionTokenizer.learn(self.captions(), TokenizerConf(**self.conf).vocab_size)
        elif self.component == LEARNED_TOKENIZER:
            from espnet2_aac.model_io.load import load_tokenizer

            tokenizer = load_tokenizer(self.start)
        else:
            tokenizer = CaptionTokenizer.from_pretrained(self.component)
        write_text(path := self.folder / TOKENIZER_FILE, tokenizer.definition)
        return {name: getattr(tokenizer, name) for name in ("vocab_size", "eos_id", "pad_id")} | {
            "digest": file_digest(path)
        }

    def load(self) -> "CaptionTokenizer":
        from espnet2_aac.model_io.tokenizer import CaptionTokenizer

        return CaptionTokenizer.parse(self.file.read_bytes(), self.vocabulary, self.file)
