"""A reranking scorer that uses CLAP, a pretrained model of audio and text."""

import math

import numpy as np
import torch
from torch.nn.functional import normalize
from transformers import ClapFeatureExtractor, ClapModel

from espnet2_aac.config import Conf
from espnet2_aac.decode.rerank import Candidates
from espnet2_aac.devices import inference_kernels
from espnet2_aac.encoders.huggingface import load_pretrained
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.pretrained import Asset, hub_layouts
from espnet2_aac.pretrained.hub import fetch, hub_asset, load_tokenizer


class ClapScore:
    """Scores each candidate by the cosine of CLAP's embeddings of the caption and of the whole clip."""

    def __init__(self, device: str, model: str = "laion/clap-htsat-unfused") -> None:
        folder = fetch(model, _layout)
        try:
            self._extractor = ClapFeatureExtractor.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise AacError(f"{model}: cannot be loaded as CLAP ({first_line(error)})") from error
        network = load_pretrained(ClapModel, folder, model)
        self._model, self._tokenizer, self._device = network.to(device).eval(), load_tokenizer(folder, model), device

    @staticmethod
    def assets(conf: Conf) -> list[Asset]:
        """List the CLAP model as a download."""
        return [hub_asset(conf["model"], _layout)]

    @torch.no_grad()
    @inference_kernels()
    def __call__(self, clip: Candidates) -> list[float]:
        """Return the cosine of each candidate caption and the clip's audio, as CLAP embeds them."""
        wave = clip.audio(self._extractor.sampling_rate)
        # The extractor would crop longer audio at random, so every window is embedded and they are averaged.
        windows = np.array_split(wave, math.ceil(len(wave) / self._extractor.nb_max_samples))
        audio = normalize(torch.cat([self._embed(window) for window in windows]).mean(dim=0), dim=0)
        tokens = self._tokenizer(clip.texts, padding=True, truncation=True, return_tensors="pt").to(self._device)
        text = self._model.text_model(input_ids=tokens["input_ids"], attention_mask=tokens["attention_mask"])
        return (normalize(self._model.text_projection(text.pooler_output)) @ audio).tolist()

    def _embed(self, window: np.ndarray) -> torch.Tensor:
        """Embed one window of audio as a unit vector (1, E). A short window is repeated, not padded with zeros.

        Given a batch, CLAP's extractor would mark a random item as long.
        """
        rate = self._extractor.sampling_rate
        inputs = self._extractor(window, sampling_rate=rate, padding="repeat", return_tensors="pt").to(self._device)
        audio = self._model.audio_model(input_features=inputs["input_features"].float(), is_longer=inputs["is_longer"])
        return normalize(self._model.audio_projection(audio.pooler_output))


def _layout(files: hub_layouts.Selection) -> None:
    """Select a CLAP model's weights, feature extractor and tokenizer in a hub repository."""
    hub_layouts.audio_model(files)
    hub_layouts.tokenizer(files)
