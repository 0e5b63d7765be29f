"""The loss that is minimised: a weighted sum of named terms.

What a loss term may know beyond its batch.

The `AbsESPnetModel` wrapper: a batch in, the loss and its statistics out.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from espnet2.train.abs_espnet_model import AbsESPnetModel
from torch import Tensor, nn

from espnet2_aac.config.inference import BeamConf
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.decode.beam import beam_search
from espnet2_aac.encoders.base import takes_augment
from espnet2_aac.errors import AacError, listing
from espnet2_aac.model import LOSSES
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.model.losses import Forward
from espnet2_aac.model.precision import Arithmetic
from espnet2_aac.model_io.tokenizer import CaptionTokenizer
from espnet2_aac.text_models import Embedder
from espnet2_aac.train.augment import build_augmenter


@dataclass(frozen=True)
class Corpus:
    """A term's optional method `prepare` gets it once, before training."""

    references: Sequence[Sequence[str]]  # of each training clip
    tokenizer: CaptionTokenizer
    device: str  # that the model will be on
    load_embedder: Callable[[str], Embedder] | None  # onto a device; None if the config has no embedder
    embeddings: Mapping[str, np.ndarray]  # of each normalised training and validation caption


class Objective(nn.Module):
    """A term that is a module is a submodule, so its parameters are trained and kept in checkpoints."""

    def __init__(self, config: TrainConfig) -> None:
        super().__init__()
        self._terms = [(term, LOSSES.build(term.name, term.conf)) for term in config.loss_terms]
        for term, compute in self._terms:
            if isinstance(compute, nn.Module):
                self.add_module(term.statistic, compute)

    def prepare(self, corpus: Callable[[], Corpus]) -> None:
        """The corpus is only read if a term asks for it."""
        for _, compute in self._terms:
            if hasattr(compute, "prepare"):
                compute.prepare(corpus())

    def forward(self, forward: Forward) -> dict[str, Tensor]:
        """Each term before its weight, and their sum as `loss`."""
        values, total = {}, forward.logits.new_zeros(()).float()
        for term, compute in self._terms:
            value = values[term.statistic] = compute(forward)
            if not isinstance(value, Tensor) or value.ndim:
                raise AacError(f"the loss term {term.name!r} must return a tensor of one number, with no dimension")
            total = total + term.weight * value
        return {"loss": total, **values}


class ESPnetAACModel(AbsESPnetModel):
    """Without an `encoder`, batches hold features."""

    def __init__(self, model: CaptionModel, encoder: nn.Module | None, bands: int, config: TrainConfig) -> None:
        super().__init__()
        self.model, self._bands = model, bands
        # Only a trained encoder is a submodule. A frozen one so stays in evaluation mode, and out of the
        # optimiser, of DDP and of every checkpoint.
        self.encoder = None if config.freeze_encoder else encoder
        self._encoders = [] if encoder is None else [encoder]
        self.objective = Objective(config)
        self.augmenter = build_augmenter(config, encoder is not None, encoder is not None and takes_augment(encoder))

    def forward(
        self,
        speech: Tensor,
        speech_lengths: Tensor,
        text: Tensor,
        text_lengths: Tensor,
        text_clip: Tensor,
        references: Sequence[Sequence[str]] = (),
        embedding: Tensor | None = None,
        utt_id: Sequence[str] = (),
        starts: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """The arguments are those of `collate`."""
        encoded = self.model.encode(*self._features(speech, speech_lengths))
        memory, lengths = encoded.memory, encoded.lengths
        if len(text) > len(speech):
            memory, lengths = memory[text_clip], lengths[text_clip]
        logits, targets = self.model.decoder.teacher_force(memory, lengths, text, text_lengths, starts)
        forward = Forward(self.model, encoded, logits, targets, text_lengths, text_clip, embedding, references)
        losses = self.objective(forward)
        if not losses["loss"].isfinite():
            raise AacError(
                f"the loss is {losses['loss'].item()} on the clips {listing(utt_id, len(utt_id))}. Check them, or "
                "lower lr in optim_conf. The last finished epoch is kept"
            )
        # Copies, since ESPnet divides the loss by accum_grad in place.
        stats = {name: value.detach().clone()[None] for name, value in losses.items()}
        stats["acc"] = (logits.detach().max(dim=1).indices == targets).float().mean()[None]
        # ESPnet averages by this weight. In validation, tokens make the accuracy that of the whole set.
        # In training, clips let devices count as accumulated batches do.
        weight = torch.tensor([len(speech) if self.training else len(targets)], device=speech.device)
        return losses["loss"][None], stats, weight

    @torch.no_grad()
    def caption(self, speech: Tensor, speech_lengths: Tensor, longest: int) -> list[tuple[int, ...]]:
        """Each clip's tokens by beam search, up to `longest` with EOS. It draws no random number."""
        device, decoder = next(self.model.parameters()).device, self.model.decoder
        speech = speech[:, : int(speech_lengths.max())]
        encoded = self.model.encode(*self._features(speech.to(device), speech_lengths.to(device)))
        length = max(3, min(longest + 1, decoder.max_tokens or longest + 1))
        conf = BeamConf(min_length=min(BeamConf().min_length, length - 1), max_length=length)
        return [found[0].tokens if found else () for found in beam_search(decoder.start(encoded), conf)]

    def collect_feats(self, speech: Tensor, speech_lengths: Tensor, **_: Tensor) -> dict[str, Tensor]:
        features, lengths = self._features(speech, speech_lengths)
        return {"feats": features, "feats_lengths": lengths}

    def _features(self, speech: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        for encoder in self._encoders:
            options = {}
            if self.training:
                speech, lengths = self.augmenter.waves(speech, lengths, encoder.sample_rate)  # type: ignore[arg-type]
                options = {"augment": self.augmenter.spectrogram} if self.augmenter.functions["spectrogram"] else {}
            arithmetic = Arithmetic("fp32", speech.device.type, packs=False)
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.encoder is not None), arithmetic:
                speech, lengths, *_ = encoder.to(speech.device)(speech, lengths, **options)
        return self.augmenter.tokens(speech, lengths, self._bands) if self.training else (speech, lengths)
