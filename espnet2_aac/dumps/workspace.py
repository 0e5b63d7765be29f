"""A work folder as one config sees it: its data, pretrained parts and dumps.

It remembers what it has read. Build another to see what has been written since.

The list of pre-training clips that cannot be used: a line each, with its set, its id and the cause, between tabs.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from espnet2_aac.cache.keys import digest
from espnet2_aac.config.model import NO_AUDIO, Architecture
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.data.atomic import write_text
from espnet2_aac.data.datadir import Clip, read_captions, read_data_dir
from espnet2_aac.dumps.audio import AudioDump, ExtractedFeatures, FormattedAudio, MixedAudio, feature_size
from espnet2_aac.dumps.components import (
    DecoderPart,
    EmbedderPart,
    EncoderPart,
    ExtractedPart,
    Part,
    TokenizerPart,
    encoder_id,
)
from espnet2_aac.dumps.features import LOSSLESS_BITS, Embeddings, FeatureDump, JoinedDumps
from espnet2_aac.errors import AacError
from espnet2_aac.mixup.directory import is_mixup_dir, read_source_set, shared_name
from espnet2_aac.model_io.card import EncoderCard, SeenSet

LEFT_OUT_FILE = "left_out.tsv"


def write_left_out(path: Path, causes: Mapping[str, Mapping[str, str]]) -> None:
    """No file stands for an empty list."""
    rows = [(name, key, " ".join(cause.split())) for name in causes for key, cause in sorted(causes[name].items())]
    if rows:
        write_text(path, "".join("\t".join(row) + "\n" for row in rows))
    else:
        path.unlink(missing_ok=True)


def read_left_out(path: Path | None) -> dict[str, dict[str, str]]:
    causes: dict[str, dict[str, str]] = {}
    for line in path.read_text("utf-8").splitlines() if path and path.exists() else ():
        name, key, cause = line.split("\t")
        causes.setdefault(name, {})[key] = cause
    return causes


@dataclass(frozen=True)
class Workspace:
    root: Path
    config: TrainConfig
    training_sets: Sequence[str] = ()  # from whose captions a tokenizer is learned,
    start: str = ""  # unless training starts from this model
    bad_shares: Mapping[str, float] = field(default_factory=dict)  # of each set's clips that may be unusable
    left_out_file: Path | None = None
    _known: dict[tuple[object, ...], Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def data(self, name: str) -> Path:
        return self.root / "data" / name

    def clips(self, name: str) -> list[Clip]:
        return self._once(lambda: read_data_dir(self.data(name)), "clips", name)

    def captions(self, name: str) -> dict[str, tuple[str, ...]]:
        def read() -> dict[str, tuple[str, ...]]:
            if is_mixup_dir(self.data(name)):
                return {key: tuple(texts) for key, texts in read_captions(self.data(name)).items()}
            return {clip.id: clip.captions for clip in self.clips(name) if clip.captions}

        return self._once(read, "captions", name)

    def all_captions(self, sets: Sequence[str]) -> list[str]:
        return [caption for name in sets for texts in self.captions(name).values() for caption in texts]

    @cached_property
    def left_out(self) -> dict[str, dict[str, str]]:
        """By set and id: why a clip is not trained on."""
        return read_left_out(self.left_out_file)

    @cached_property
    def encoder(self) -> EncoderPart:
        named = self._parts_dir, self.config.encoder, self.config.encoder_conf
        return ExtractedPart(*named, self._feature_size) if self.config.extracted else EncoderPart(*named)

    @cached_property
    def streams(self) -> list["Workspace"]:
        """One for each encoder, as a config with that encoder alone sees it. So they share their dumps."""
        if len(streams := self.config.streams) == 1:
            return [self]
        return [replace(self, config=replace(self.config, **vars(stream))) for stream in streams]

    @cached_property
    def embedder(self) -> EmbedderPart | None:
        name = self.config.embedder
        return None if name is None else EmbedderPart(self._parts_dir, name, self.config.embedder_conf)

    @cached_property
    def decoder(self) -> DecoderPart | None:
        """The paper's has nothing to settle."""
        name, conf = self.config.decoder, self.config.decoder_conf
        return None if name.lower() == "bart" and "pretrained" not in conf else DecoderPart(self._parts_dir, name, conf)

    @cached_property
    def tokenizer(self) -> TokenizerPart:
        name, conf = self.config.tokenizer, self.config.tokenizer_conf
        return TokenizerPart(self._parts_dir, name, conf, lambda: self.all_captions(self.training_sets), self.start)

    @property
    def parts(self) -> list[Part]:
        streams = {own.encoder.folder: own.encoder for own in self.streams if own is not self}.values()
        parts = *streams, self.encoder, self.embedder, self.decoder, self.tokenizer
        return [part for part in parts if part is not None]

    @cached_property
    def architecture(self) -> Architecture:
        """As a model stores it."""
        vocabulary = self.tokenizer.vocabulary
        config = replace(self.config, decoder_conf=self.decoder.record["conf"]) if self.decoder else self.config
        return config.architecture(
            [size for stream in self.streams for size in _layer_sizes(stream.encoder.card)],
            embedding_size=self.embedder.card.size if self.embedder else None,
            vocab_size=vocabulary.size,
            eos_id=vocabulary.eos_id,
            pad_id=vocabulary.pad_id,
        )

    @property
    def untrained_architecture(self) -> Architecture:
        """With the settings that only say which weights the decoder starts from."""
        return replace(self.architecture, decoder_conf=self.config.decoder_conf | self.architecture.decoder_conf)

    def recorded(self, name: str, sample_rate: int | None = None) -> FormattedAudio:
        """By default at the rate of the config's encoder. At `NO_AUDIO`, the features of the set's `feats.scp`."""
        rate = self.encoder.card.sample_rate if sample_rate is None else sample_rate
        clips, share = partial(self.clips, name), self.bad_shares.get(name, 0)
        if rate == NO_AUDIO:
            folder = self.root / "dump" / "extracted" / name
            return self._once(lambda: ExtractedFeatures(clips, self.data(name), folder, share), "extracted", name)
        return self._once(lambda: FormattedAudio(clips, self.audio_dir(name, rate), rate, share), "audio", name, rate)

    def seen_set(self, name: str, role: Literal["training", "validation"], sample_rate: int | None = None) -> SeenSet:
        """Describe a dumped set for a model's card, with the digests of its clips."""
        dump = self.recorded(name, sample_rate)
        return SeenSet(name, role, dump.sample_rate, " ".join(sorted(clip.digest for clip in dump.clips.values())))

    def mixed(self, name: str) -> MixedAudio:
        source = self.recorded(read_source_set(self.data(name)))
        folder, pool = (self.audio_dir(own, source.sample_rate) for own in (name, shared_name(name)))
        return self._once(lambda: MixedAudio(self.data(name), folder, pool, source), "mixed", name)

    def audio(self, name: str) -> AudioDump[Any]:
        return self.mixed(name) if is_mixup_dir(self.data(name)) else self.recorded(name)

    def audio_dir(self, name: str, sample_rate: int) -> Path:
        return self.root / "dump" / "raw" / str(sample_rate) / name

    def features(self, name: str, lossless: bool = False) -> FeatureDump | JoinedDumps:
        dumps = [stream.dump(name, lossless) for stream in self.streams]
        return JoinedDumps(dumps, [own.encoder.card.bands for own in self.streams]) if dumps[1:] else dumps[0]

    def dump(self, name: str, lossless: bool = False) -> FeatureDump:
        """Of one stream. A set that is decoded is dumped losslessly, so that its captions are those of its audio."""
        bits, root = LOSSLESS_BITS if lossless else self.config.feats_bits, self.features_dir(self.encoder.card)
        left_out = self.left_out.get(name, {})
        rest = root, bits, self.config.feats_precision, self._load_encoder, left_out
        return self._once(lambda: FeatureDump(self.audio(name), *rest), name, bits)

    def features_dir(self, card: EncoderCard) -> Path:
        key = digest(encoder_id(card), self.config.feats_bits)
        return self.root / "dump" / "feats" / f"{_folder_name(card.name)}-{key}{self._precision_suffix}"

    def embeddings(self, sets: Sequence[str]) -> Embeddings | None:
        if self.embedder is None:
            return None
        name = f"{_folder_name(self.embedder.component)}-{self.embedder.key}{self._precision_suffix}"
        load = partial(self.embedder.load, precision=self.config.feats_precision)
        return Embeddings(self.root / "dump" / "embeddings" / name, self.all_captions(sets), load)

    def upgrade(self, sets: Sequence[str] = ()) -> dict[str, str]:
        """Convert what older releases stored for this config and `sets`, and return the new digests by the old ones."""
        from espnet2_aac.migrations import work_folder

        renamed: dict[str, str] = {}
        for convert in work_folder.pending_conversions(self.root):
            convert()
        for part in self.parts:
            with suppress(AacError):  # stage 1 reports a component that cannot be found
                if not isinstance(part, TokenizerPart | ExtractedPart):
                    renamed |= work_folder.rekey_component(
                        self.root, part.registry, part.component, part.conf, part.key
                    )
                if isinstance(part, EncoderPart):
                    renamed |= work_folder.rekey_features(self.root, part.card, encoder_id(part.card))
        for name, stream in itertools.product(sets, self.streams):
            for dump_of in Workspace.audio, Workspace.dump:
                with suppress(AacError):  # training names what is missing
                    work_folder.adopt_shards(self.root, dump_of(replace(stream), name))
        return renamed

    @property
    def _precision_suffix(self) -> str:
        return "" if self.config.feats_precision == "fp32" else f"-{self.config.feats_precision}"

    @property
    def _parts_dir(self) -> Path:
        return self.root / "downloads" / "models"

    def _feature_size(self) -> int:
        if not self.training_sets:
            raise AacError("the size of extracted features is that of the training set's, and there is none")
        return feature_size(self.data(self.training_sets[-1]))

    def _load_encoder(self, device: str) -> Any:
        return self._once(lambda: self.encoder.load(device), "encoder", device)

    def _once[T](self, make: Callable[[], T], *key: object) -> T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]


def _layer_sizes(card: EncoderCard) -> list[int]:
    """An encoder whose setting `layer` is a list gives those layers side by side."""
    layers = card.conf.get("layer")
    count = len(layers) if isinstance(layers, list) and layers and card.output_size % len(layers) == 0 else 1
    return [card.output_size // count] * count


def _folder_name(component: str) -> str:
    return re.sub(r"\W+", "_", component)
