"""Inference, for the recipe and the Python API alike: encode, search, score, rank.

Each part is loaded when it is first needed, and nothing is kept from one call to the next. Once `load` has been
called, threads can share a pipeline.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from espnet2_aac.audio.clips import Wave, wave_digest
from espnet2_aac.config.inference import InferenceConfig
from espnet2_aac.decode import SCORERS
from espnet2_aac.decode.hypothesis import Hypothesis, NBest
from espnet2_aac.decode.rerank import Candidates, EncoderScore, IsFluent, rerank, with_scores
from espnet2_aac.errors import AacError
from espnet2_aac.inference.rerankers import load_detector, load_embedder, load_scorer, reranking_embedder
from espnet2_aac.model_io.card import ModelCard
from espnet2_aac.model_io.plug_ins import naming_packages

if TYPE_CHECKING:
    from torch import Tensor

    from espnet2_aac.model.precision import Arithmetic
    from espnet2_aac.model_io.trained import TrainedModel


class Sound(Protocol):
    def at(self, sample_rate: int) -> Wave: ...


class Pipeline:
    """Of one model, or of an ensemble's members."""

    def __init__(
        self,
        cards: Sequence[ModelCard],
        load: Callable[[], Sequence["TrainedModel"]],
        config: InferenceConfig,
        device: str,
    ) -> None:
        self.cards, self._load, self.config, self.device = cards, load, config, device
        self._scorers: dict[str, Any] = {}
        self._detectors: dict[bool, IsFluent | None] = {}

    @property
    def sample_rate(self) -> int:
        """At which a clip's audio seeds its samples."""
        return min(card.encoder.sample_rate for card in self.cards)

    @cached_property
    def members(self) -> Sequence["TrainedModel"]:
        return [member.to(self.device) for member in self._load()]

    @cached_property
    def arithmetic(self) -> "Arithmetic":
        from espnet2_aac.model.precision import Arithmetic

        return Arithmetic(self.config.precision, self.device)

    @property
    def is_fluent(self) -> IsFluent | None:
        if (wanted := self.config.uses_detector) not in self._detectors:
            self._detectors[wanted] = load_detector(self.config, self.device)
        return self._detectors[wanted]

    def searching(self, config: InferenceConfig) -> "Pipeline":
        """With another search or other weights. The two share what either loads."""
        other = copy.copy(self)
        other.config = config
        return other

    def load(self) -> None:
        """Every part, now."""
        for name in self.config.scorers:
            self._scorer(name)
        _ = self.arithmetic, self.is_fluent, self.members

    def __call__(self, sounds: Sequence[Sound]) -> list[list[Hypothesis]]:
        """Each sound's candidates, best first."""
        waves_at = cache(lambda rate: [sound.at(rate) for sound in sounds])
        encoders = {member.card.encoder.digest: member for member in self.members}  # equal ones run once
        tokens = {key: self.encode(member, waves_at) for key, member in encoders.items()}
        features = [tokens[member.card.encoder.digest] for member in self.members]
        lists = self.search(features, [wave_digest(wave) for wave in waves_at(self.sample_rate)])
        clips = [Candidates(n.hypotheses, n.audio_embedding, s.at) for n, s in zip(lists, sounds, strict=True)]
        scores = {name: self.score(name, clips) for name in self.config.scorers}
        return self.rank(with_scores([clip.hypotheses for clip in clips], scores), self.config.rerank_conf)

    def given(self, sound: Sound, texts: Sequence[str]) -> list[Hypothesis]:
        """Normalised captions as candidates, in their order."""
        from espnet2_aac.decode.search import force

        features = self._features(sound)
        targets = [self.members[0].tokenizer.encode(text) for text in texts]
        with self.arithmetic:
            log_probs, embedding = force([member.model for member in self.members], features, targets)
        clip = Candidates([Hypothesis(t, p, p) for t, p in zip(texts, log_probs, strict=True)], embedding, sound.at)
        [scored] = with_scores([clip.hypotheses], {name: self.score(name, [clip]) for name in self.config.scorers})
        return [self.rank([[hypothesis]], self.config.rerank_conf)[0][0] for hypothesis in scored]

    def embed_audio(self, sound: Sound) -> list[np.ndarray]:
        """Each member's embedding (E,)."""
        from espnet2_aac.decode.search import audio_embedding

        features = self._features(sound)
        with self.arithmetic:
            return [audio_embedding(member.model, own) for member, own in zip(self.members, features, strict=True)]

    def embed_text(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each member's embeddings (N, E)."""
        return self._scorer("encoder").embed(texts)

    def encode(self, member: "TrainedModel", waves_at: Callable[[int], Sequence[Wave]]) -> list["Tensor"]:
        from espnet2_aac.encoders.streams import encode_sounds

        return list(encode_sounds(member.encoder, waves_at, self.device, self.arithmetic))

    def search(self, features: Sequence[Sequence["Tensor"]], audio_digests: Sequence[str]) -> list[NBest]:
        """`features` holds, for each member, the tokens (P, D) of each clip."""
        from espnet2_aac.decode.search import search

        models, detokenize = [member.model for member in self.members], self.members[0].tokenizer.decode
        features = [[clip.to(self.device) for clip in clips] for clips in features]
        with self.arithmetic:
            return search(models, detokenize, features, audio_digests, self.config)

    def score(self, name: str, clips: Sequence[Candidates]) -> list[list[float]]:
        """One scorer's values."""
        scorer = self._scorer(name)
        found = scorer.batch(clips) if hasattr(scorer, "batch") else [scorer(clip) for clip in clips]
        try:
            values = [[float(value) for value in row] for row in found]
            fits = [len(row) for row in values] == [len(clip.hypotheses) for clip in clips]
        except (TypeError, ValueError):
            fits = False
        if not fits or not all(np.isfinite(row).all() for row in values):
            raise AacError(f"the scorer {name!r} must give one finite number for each candidate")
        return values

    def rank(self, lists: Sequence[Sequence[Hypothesis]], weights: Mapping[str, float]) -> list[list[Hypothesis]]:
        """Beam search is neither reranked nor filtered."""
        if self.config.method == "beam":
            return [list(hypotheses) for hypotheses in lists]
        return rerank(lists, weights, self.is_fluent)

    def _features(self, sound: Sound) -> list["Tensor"]:
        return [self.encode(member, lambda rate: [sound.at(rate)])[0].to(self.device) for member in self.members]

    def _scorer(self, name: str) -> Any:
        if name not in self._scorers:
            with naming_packages(self.cards):
                self._scorers[name] = self._load_scorer(name)
        return self._scorers[name]

    def _load_scorer(self, name: str) -> Any:
        if SCORERS.target(name) != SCORERS.built_in["encoder"]:
            return load_scorer(name, self.config.scorers_conf.get(name, {}), self.device)
        cards = [reranking_embedder(card.embedder, self.config.embedder) for card in self.cards]
        return EncoderScore([(load_embedder(card, self.device, self.config.precision), card.size) for card in cards])
