"""One adapter for transformers' audio encoders: Whisper, AST, and wav2vec 2.0 with its relatives."""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from espnet2_aac.config import Conf
from espnet2_aac.encoders.base import AudioEncoder, chosen_layers, pad, unpad
from espnet2_aac.errors import AacError, first_line, listing
from espnet2_aac.pretrained import Asset, hub_layouts
from espnet2_aac.pretrained.hub import fetch, hub_asset

_AST = "audio-spectrogram-transformer"
_EXTRACTORS = {
    "whisper": "WhisperFeatureExtractor",
    _AST: "ASTFeatureExtractor",
    **dict.fromkeys(
        ("wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio"), "Wav2Vec2FeatureExtractor"
    ),
}
_MIN_SAMPLES = 400  # one frame of any of them


class TransformersEncoder(AudioEncoder):
    """
    Args:
        model: a hub id or folder.
        layer: the block whose output is returned, counted from 1; by default the model's own output.
            The outputs of a list of blocks lie side by side.
        pad_to_window: Whisper was trained on audio padded to 30 s. False leaves the padding out, which
            gives other features and is several times faster on short clips.
        described: in a packed model, the configs that stand in for `model`.
    """

    def __init__(
        self,
        model: str | None = None,
        layer: int | list[int] | None = None,
        pad_to_window: bool = True,
        described: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if described is not None:
            whole, self.extractor = _from_description(described)
        elif model is not None:
            whole, self.extractor = _from_pretrained(model)
        else:
            raise AacError("encoder_conf of 'transformers': 'model' is required: a hub id or a folder")
        self.config = copy.deepcopy(whole.config)  # as published: it is part of the encoder's digest
        _keep_every_block(whole)
        self.network = whole.encoder if self.config.model_type == "whisper" else whole
        self.sample_rate = self.extractor.sampling_rate
        self.layer, self.pad_to_window = layer, pad_to_window
        self._earlier_layers: list[int] = []  # whose outputs come before the last block's
        if layer is not None:
            stack = getattr(self.network, "encoder", self.network)
            *self._earlier_layers, last = chosen_layers(layer, len(stack.layers))
            self._drop_blocks_after(stack, last)

        self.window: int | None = None  # the most samples that the network takes at once
        if self.config.model_type == "whisper":
            self.window = self.extractor.n_samples
        elif self.config.model_type == _AST:
            self.window = 400 + (self.config.max_length - 1) * 160
            self.bands = (self.config.num_mel_bins - self.config.patch_size) // self.config.frequency_stride + 1

    @staticmethod
    def assets(conf: Conf) -> list[Asset]:
        needed = conf["model"] is not None and conf["described"] is None
        return [hub_asset(conf["model"], hub_layouts.audio_model)] if needed else []

    def output_size(self) -> int:
        return self.config.hidden_size * (len(self._earlier_layers) + 1)

    def portable_conf(self) -> Conf:
        config = {key: value for key, value in self.config.to_dict().items() if not key.startswith("_")}
        described = {"config": config, "extractor": self.extractor.to_dict()}
        return {"layer": self.layer, "pad_to_window": self.pad_to_window, "described": described}

    def forward(self, wave: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        # One clip at a time, since several of these models let padding into their normalisation.
        return pad([self._encode(clip) for clip in unpad(wave, lengths)])

    def _encode(self, wave: Tensor) -> Tensor:
        """A clip longer than the window is encoded in equal parts, whose tokens follow each other."""
        if len(wave) < _MIN_SAMPLES:
            raise AacError(f"too short for {self.config.model_type}, which needs {_MIN_SAMPLES} samples")
        encode = {"whisper": self._whisper, _AST: self._ast}.get(self.config.model_type, self._wav2vec2)
        parts = math.ceil(len(wave) / self.window) if self.window else 1
        return torch.cat([encode(part) for part in wave.tensor_split(parts)])

    def _inputs(self, wave: Tensor, **options: Any) -> Tensor:
        with torch.autocast(wave.device.type, enabled=False):
            samples = wave.float().cpu().numpy()
            batch = self.extractor(samples, sampling_rate=self.sample_rate, return_tensors="pt", **options)
        return batch[self.extractor.model_input_names[0]].to(wave.device)

    def _wav2vec2(self, wave: Tensor) -> Tensor:
        return self._outputs(self._inputs(wave))

    def _outputs(self, inputs: Tensor) -> Tensor:
        output = self.network(inputs, output_hidden_states=bool(self._earlier_layers))
        return torch.cat([*(output.hidden_states[n] for n in self._earlier_layers), output.last_hidden_state], 2)[0]

    def _whisper(self, wave: Tensor) -> Tensor:
        # Its own forward accepts exactly 30 s.
        network = self.network
        mel = self._inputs(wave, padding="max_length" if self.pad_to_window else "longest")
        x = F.gelu(network.conv2(F.gelu(network.conv1(mel)))).transpose(1, 2)
        x = x + network.embed_positions.weight[: x.size(1)]
        earlier = []
        for number, block in enumerate(network.layers, 1):
            x = block(x, None)
            earlier += [x] * (number in self._earlier_layers)
        steps = math.ceil(len(wave) // self.extractor.hop_length / 2)
        return torch.cat([*earlier, network.layer_norm(x)], 2)[0, :steps]

    def _ast(self, wave: Tensor) -> Tensor:
        # Two class tokens come first, and the patches follow band by band. Ours go step by step.
        patches = self._outputs(self._inputs(wave))[2:].unflatten(0, (self.bands, -1))
        frames = 1 + (len(wave) - 400) // 160
        steps = max(1, (frames - self.config.patch_size) // self.config.time_stride + 1)
        return patches[:, :steps].transpose(0, 1).flatten(0, 1)

    def _drop_blocks_after(self, stack: Any, layer: int) -> None:
        """The model's final normalisation goes too, unless `layer` is the last block."""
        if layer < len(stack.layers):
            del stack.layers[layer:]
            if self.config.model_type == _AST:
                self.network.layernorm = nn.Identity()
            elif self.config.model_type in ("whisper", "wav2vec2-conformer") or getattr(
                self.config, "do_stable_layer_norm", False
            ):
                stack.layer_norm = nn.Identity()


def _keep_every_block(model: nn.Module) -> None:
    """LayerDrop skips blocks at random in training. They get no gradient then, which DDP refuses."""
    for module in model.modules():
        for holder in module, getattr(module, "config", None):
            if hasattr(holder, "layerdrop"):
                holder.layerdrop = 0.0  # type: ignore[union-attr]


def _check_type(model_type: object, where: str) -> None:
    if model_type not in _EXTRACTORS:
        raise AacError(f"{where}: the model type {model_type!r} is not one of {', '.join(_EXTRACTORS)}")


def _from_pretrained(source: str) -> tuple[Any, Any]:
    folder = fetch(source, hub_layouts.audio_model)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _check_type(config.model_type, source)
        config.apply_spec_augment = False  # ours is applied outside
        config.mask_time_prob = config.mask_feature_prob = 0.0
        model, report = transformers.AutoModel.from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        extractor = getattr(transformers, _EXTRACTORS[config.model_type]).from_pretrained(folder)
    except (OSError, ValueError, RuntimeError) as error:
        raise AacError(f"{source}: not a transformers audio model ({first_line(error)})") from error
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("decoder.")):
        raise AacError(f"{source}: weights are missing: {listing(missing, 3)}")
    return model, extractor


def _from_description(described: Conf) -> tuple[Any, Any]:
    # A config can name attention kernels and model code to download, so those keys are left out.
    settings = {
        key: value
        for key, value in described["config"].items()
        if not key.startswith("_") and "implementation" not in key and key != "auto_map"
    }
    _check_type(settings.get("model_type"), "encoder_conf")
    config = transformers.AutoConfig.for_model(**settings)
    extractor = getattr(transformers, _EXTRACTORS[config.model_type]).from_dict(dict(described["extractor"]))
    return transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False), extractor
