"""The pretrained parts that a config names, loaded once and described on disk.

Later stages read these records instead of the originals. So they need no network, and a command that only
checks whether its output is current need not import torch.
"""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from espnet2_aac.embedders import EMBEDDERS, Embedder
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.atomic import write_bytes, write_text
from espnet2_aac.fileio.fingerprint import digest, signature
from espnet2_aac.fileio.formats import Record
from espnet2_aac.settings.model import Architecture
from espnet2_aac.settings.training import TrainConfig
from espnet2_aac.store.card import ENCODER_FILE, TOKENIZER_FILE, EmbedderCard, EncoderCard
from espnet2_aac.validation import build

if TYPE_CHECKING:
    from espnet2_aac.encoders.base import AudioEncoder
    from espnet2_aac.store.tokenizer import CaptionTokenizer

_RECORD = "component.json"
_PROBE = "a dog barks while rain falls on a roof"


@dataclass(frozen=True)
class Pretrained:
    root: Path
    config: TrainConfig

    @cached_property
    def _encoder_dir(self) -> Path:
        name, conf = self.config.encoder, self.config.encoder_conf
        return self.root / f"encoder-{digest(name, signature(conf), ENCODERS.source_digest(name))}"

    @property
    def has_encoder(self) -> bool:
        return (self._encoder_dir / _RECORD).exists()

    @cached_property
    def encoder(self) -> EncoderCard:
        if not self.has_encoder:
            from espnet2_aac.encoders.base import build_encoder
            from espnet2_aac.fileio.weights import state_to_bytes
            from espnet2_aac.store.encoder import describe_encoder

            name, conf = self.config.encoder, self.config.encoder_conf
            encoder = build_encoder(name, conf)
            write_bytes(self._encoder_dir / ENCODER_FILE, state_to_bytes(encoder.state_dict()))
            formats.save("component", self._encoder_dir / _RECORD, asdict(describe_encoder(name, conf, encoder)))
        path = self._encoder_dir / _RECORD
        return build(EncoderCard, formats.load("component", path), str(path))

    @property
    def encoder_file(self) -> Path:
        _ = self.encoder  # writes it
        return self._encoder_dir / ENCODER_FILE

    @cached_property
    def encoder_id(self) -> str:
        return digest(self.encoder.digest, ENCODERS.source_digest(self.config.encoder))

    def load_encoder(self, device: str) -> "AudioEncoder":
        from espnet2_aac.fileio.weights import state_from_bytes
        from espnet2_aac.store.encoder import restore_encoder

        path = self.encoder_file
        return restore_encoder(self.encoder, state_from_bytes(path.read_bytes(), path), path).to(device)

    @cached_property
    def embedder_id(self) -> str | None:
        name = self.config.embedder
        return name and digest(name, signature(self.config.embedder_conf), EMBEDDERS.source_digest(name))

    @cached_property
    def embedder(self) -> EmbedderCard | None:
        if self.config.embedder is None:
            return None
        if not self._embedder_record.exists():
            self.load_embedder("cpu")
        size = len(formats.load("component", self._embedder_record)["probe"])
        return EmbedderCard(self.config.embedder, self.config.embedder_conf, size)

    def load_embedder(self, device: str) -> Embedder:
        """Refuses a model that has changed behind its name, whose vectors would not match the cached ones."""
        embed = EMBEDDERS.build(str(self.config.embedder), self.config.embedder_conf, device)
        probe, path = np.asarray(embed([_PROBE]))[0], self._embedder_record
        if not path.exists():
            formats.save("component", path, {"probe": probe.tolist()})
        known = np.array(formats.load("component", path)["probe"])
        if known.shape != probe.shape or np.linalg.norm(known - probe) > 0.02 * np.linalg.norm(known):
            raise AacError(
                f"the embedder {self.config.embedder!r} no longer gives the vectors that it gave before. Name the "
                f"old model's folder, or delete {path.parent} and dump/embeddings/*-{self.embedder_id}"
            )
        return embed

    @property
    def _embedder_record(self) -> Path:
        return self.root / f"embedder-{self.embedder_id}" / _RECORD

    @cached_property
    def _tokenizer_dir(self) -> Path:
        return self.root / f"tokenizer-{digest(signature(self.config.tokenizer))}"

    @cached_property
    def vocabulary(self) -> Record:
        """`vocab_size`, `eos_id` and `pad_id`."""
        if not (self._tokenizer_dir / _RECORD).exists():
            from espnet2_aac.store.tokenizer import CaptionTokenizer

            tokenizer = CaptionTokenizer.from_pretrained(self.config.tokenizer)
            write_text(self._tokenizer_dir / TOKENIZER_FILE, tokenizer.definition)
            record = {name: getattr(tokenizer, name) for name in ("vocab_size", "eos_id", "pad_id")}
            formats.save("component", self._tokenizer_dir / _RECORD, record)
        return formats.load("component", self._tokenizer_dir / _RECORD)

    @property
    def tokenizer_file(self) -> Path:
        _ = self.vocabulary  # writes it
        return self._tokenizer_dir / TOKENIZER_FILE

    def load_tokenizer(self) -> "CaptionTokenizer":
        from espnet2_aac.store.tokenizer import CaptionTokenizer

        eos_id, pad_id = self.vocabulary["eos_id"], self.vocabulary["pad_id"]
        return CaptionTokenizer(self.tokenizer_file.read_text("utf-8"), eos_id, pad_id)

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(
            self.config,
            feature_size=self.encoder.output_size,
            embedding_size=self.embedder.size if self.embedder else None,
            **self.vocabulary,
        )


def architecture_of(config: TrainConfig, **sizes: Any) -> Architecture:
    """`sizes` are those that the pretrained parts decide."""
    names = ("model_conf", "postencoder", "postencoder_conf", "decoder", "decoder_conf")
    return build(Architecture, {name: getattr(config, name) for name in names} | sizes, "model_conf and decoder_conf")
