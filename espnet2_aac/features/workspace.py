"""Where a config's data and dumps lie in a work folder."""

import re
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from espnet2_aac.features.audio import AudioDump, FormattedAudio, MixedAudio
from espnet2_aac.features.embeddings import EmbeddingCache
from espnet2_aac.features.encoder_features import FeatureDump
from espnet2_aac.features.pretrained import Pretrained
from espnet2_aac.fileio.fingerprint import digest
from espnet2_aac.mixup.mixups import is_mixup_dir, read_source_set
from espnet2_aac.settings.training import TrainConfig

LOSSLESS_BITS = 32


class Workspace:
    def __init__(self, root: Path, config: TrainConfig, device: str = "cpu") -> None:
        self.root, self.config, self.device = root, config, device
        self.pretrained = Pretrained(root / "downloads" / "models", config)
        self._load_encoder = cache(partial(self.pretrained.load_encoder, device))
        self._audio: dict[tuple[str, int], AudioDump[Any]] = {}

    def data(self, name: str) -> Path:
        return self.root / "data" / name

    def audio_dir(self, name: str, sample_rate: int) -> Path:
        return self.root / "dump" / "raw" / str(sample_rate) / name

    def audio(self, name: str, sample_rate: int | None = None) -> AudioDump[Any]:
        """By default at the rate of the config's encoder."""
        rate = sample_rate or self.pretrained.encoder.sample_rate
        if (name, rate) not in self._audio:
            data, folder = self.data(name), self.audio_dir(name, rate)
            self._audio[name, rate] = (
                MixedAudio(data, folder, self.audio(read_source_set(data), rate))
                if is_mixup_dir(data)
                else FormattedAudio(data, folder, rate)
            )
        return self._audio[name, rate]

    @property
    def features_dir(self) -> Path:
        key = digest(self.pretrained.encoder_id, self.config.feats_bits)
        return self.root / "dump" / "feats" / f"{_folder_name(self.config.encoder)}-{key}"

    def features(self, name: str, lossless: bool) -> FeatureDump:
        """A set that is decoded is dumped losslessly, so that its captions are those of its audio files."""
        bits = LOSSLESS_BITS if lossless else self.config.feats_bits
        return FeatureDump(self.audio(name), self.features_dir / name, bits, self._load_encoder, self.device)

    def existing_features(self, name: str) -> FeatureDump:
        """The set's dump, in whichever of its two forms it was made."""
        lossless = self.features(name, lossless=True)
        return lossless if all(map(lossless.is_done, lossless.shards)) else self.features(name, lossless=False)

    @cached_property
    def embeddings(self) -> EmbeddingCache:
        name = f"{_folder_name(str(self.config.embedder))}-{self.pretrained.embedder_id}"
        return EmbeddingCache(self.root / "dump" / "embeddings" / name)


def _folder_name(component: str) -> str:
    return re.sub(r"\W+", "_", component)
