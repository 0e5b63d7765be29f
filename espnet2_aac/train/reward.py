"""Reward training as a loss term: self-critical policy gradients, with the mean of a clip's samples as the baseline."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from espnet2_aac.config import Conf
from espnet2_aac.config.inference import FLUENCY_DETECTOR, SampleConf
from espnet2_aac.config.validation import build, require, settings
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.decode.hypothesis import TokenSequence
from espnet2_aac.decode.sampling import sample
from espnet2_aac.errors import AacError
from espnet2_aac.metrics.cider import CiderD
from espnet2_aac.metrics.phrases import Phrase, phrase_shares, phrases
from espnet2_aac.model.decoder import Decoder, Encoded
from espnet2_aac.model.losses import Forward
from espnet2_aac.model.precision import Arithmetic
from espnet2_aac.pretrained import Asset
from espnet2_aac.text_models.fluency import FluencyDetector, detector_asset
from espnet2_aac.train.objective import Corpus


@settings
class RewardConf:
    samples: Annotated[int, Field(ge=2)] = 5  # a clip; each is judged against their mean
    temperature: PositiveFloat = 0.7
    max_length: Annotated[int, Field(gt=5)] = 30  # in tokens
    # The weights of the reward's parts.
    cider_d: NonNegativeFloat = 1.0
    similarity: NonNegativeFloat = 0.0
    fluency: NonNegativeFloat = 0.0
    stock_phrases: NonNegativeFloat = 0.0
    fluency_detector: str = FLUENCY_DETECTOR

    def __post_init__(self) -> None:
        require(self.cider_d or self.similarity or self.fluency, "cider_d, similarity or fluency must be above 0")


class Reward:
    """Its value is minus the samples' mean reward, and its gradient is the policy gradient, as a mean over tokens."""

    def __init__(self, **conf: Any) -> None:
        self._conf = build(RewardConf, conf, "losses_conf of 'reward'")

    @staticmethod
    def assets(conf: Conf) -> list[Asset]:
        own = build(RewardConf, conf, "losses_conf of 'reward'")
        return [detector_asset(own.fluency_detector)] if own.fluency else []

    def prepare(self, corpus: Corpus) -> None:
        self._tokenizer, self._judge = corpus.tokenizer, Judge(self._conf, corpus)

    def __call__(self, forward: Forward) -> Tensor:
        decoder, encoded, conf = forward.model.decoder, forward.encoded, self._conf
        drawn = self._draw(decoder, encoded)
        texts = [[normalize_caption(self._tokenizer.decode(s.tokens)) for s in own] for own in drawn]
        shares = [np.array([sequence.count / conf.samples for sequence in own]) for own in drawn]
        rewards = self._judge(texts, shares, forward.references)
        means = [share @ reward for share, reward in zip(shares, rewards, strict=True)]
        value = torch.tensor(-np.mean(means), dtype=torch.float32, device=encoded.memory.device)
        if not torch.is_grad_enabled():
            return value

        tokens = [torch.tensor(sequence.tokens) for own in drawn for sequence in own]
        lengths = torch.tensor(list(map(len, tokens)))
        clips = torch.tensor([clip for clip, own in enumerate(drawn) for _ in own], device=value.device)
        padded = pad_sequence(tokens, batch_first=True, padding_value=decoder.vocabulary.pad_id).to(value.device)
        logits, targets = decoder.teacher_force(
            encoded.memory[clips], encoded.lengths[clips], padded, lengths.to(value.device)
        )
        advantages = np.concatenate([s * (r - mean) for s, r, mean in zip(shares, rewards, means, strict=True)])
        weights = torch.tensor(advantages / (np.concatenate(shares) @ lengths.numpy())).repeat_interleave(lengths)
        surprise = F.cross_entropy(logits.float() / conf.temperature, targets, reduction="none")
        surrogate = (surprise * weights.to(surprise)).sum()
        return value + (surrogate - surrogate.detach())

    def _draw(self, decoder: Decoder, encoded: Encoded) -> list[list[TokenSequence]]:
        """Without dropout, as in decoding. A clip's equal samples come as one, with their count."""
        own, memory = self._conf, encoded.memory.detach().float()
        longest = min(own.max_length, decoder.max_tokens or own.max_length)
        conf = SampleConf(candidates=own.samples, temperature=own.temperature, top_p=1.0, max_length=longest)
        seeds, was_training = torch.randint(2**62, (len(memory),)).tolist(), decoder.training
        arithmetic = Arithmetic("fp32", memory.device.type, packs=False)
        decoder.eval()
        try:
            with torch.no_grad(), torch.autocast(memory.device.type, enabled=False), arithmetic:
                return sample(decoder.start(Encoded(memory, encoded.lengths, None)), conf, seeds)
        finally:
            decoder.train(was_training)


class Judge:
    """The reward of each sample of a batch."""

    def __init__(self, conf: RewardConf, corpus: Corpus) -> None:
        self._conf, self._embeddings = conf, corpus.embeddings
        if conf.cider_d:
            self._cider = CiderD(corpus.references, count_end=True)
        if conf.similarity:
            if corpus.load_embedder is None:
                raise AacError("losses_conf of 'reward': similarity needs an embedder")
            self._embed = corpus.load_embedder(corpus.device)
        if conf.fluency:
            self._is_fluent = FluencyDetector(conf.fluency_detector, corpus.device)
        if conf.stock_phrases:
            self._usual = phrase_shares(text for texts in corpus.references for text in texts)

    def __call__(
        self, texts: Sequence[Sequence[str]], shares: Sequence[np.ndarray], references: Sequence[Sequence[str]]
    ) -> list[np.ndarray]:
        """By clip: its normalised `texts`, the share of its samples that each stands for, and its references."""
        conf, flat = self._conf, [text for own in texts for text in own]
        total = np.zeros(len(flat))
        if conf.cider_d:
            total += conf.cider_d * np.concatenate(list(map(self._cider.scores, texts, references)))
        if conf.similarity:
            centres = [_unit([self._embeddings[normalize_caption(t)] for t in own]).mean(axis=0) for own in references]
            cosines = _unit(self._embed(flat)) * np.repeat(centres, list(map(len, texts)), axis=0)
            total += conf.similarity * cosines.sum(axis=1)
        if conf.fluency:
            total += conf.fluency * np.array(self._is_fluent(flat))
        if conf.stock_phrases:
            total -= conf.stock_phrases * np.array(self._overuse(texts, shares))
        return np.split(total, np.cumsum(list(map(len, texts)))[:-1])

    def _overuse(self, texts: Sequence[Sequence[str]], shares: Sequence[np.ndarray]) -> list[float]:
        """For each text, summed over its 3-grams: how much larger a share of samples holds one than of references.

        So a phrase costs nothing until the model says it more often than people do. The samples are those of the
        batch's other clips, which needs no state to resume or to share between devices.
        """
        found = [list(map(phrases, own)) for own in texts]
        by_clip: list[dict[Phrase, float]] = [defaultdict(float) for _ in texts]
        in_batch: dict[Phrase, float] = defaultdict(float)
        for used, own, own_shares in zip(by_clip, found, shares, strict=True):
            for held, share in zip(own, own_shares.tolist(), strict=True):
                for phrase in held:
                    used[phrase] += share
                    in_batch[phrase] += share
        others = max(1, len(texts) - 1)
        return [
            sum(max(0.0, (in_batch[phrase] - used[phrase]) / others - self._usual.get(phrase, 0.0)) for phrase in held)
            for used, own in zip(by_clip, found, strict=True)
            for held in own
        ]


def _unit(vectors: Any) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
