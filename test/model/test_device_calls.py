"""The path that a GPU takes, on tensors that only claim to be on one. Each read of theirs would wait for it."""

from collections import Counter
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F

from espnet2_aac.config.inference import SampleConf
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.decode.sampling import sample
from espnet2_aac.encoders.base import build_encoder, extract_features, pad
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.model.decoder import Encoded
from espnet2_aac.train.objective import ESPnetAACModel
from test.support import tiny

READS = {"cpu", "item", "tolist", "numpy", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}


class Remote(torch.Tensor):
    counts: ClassVar = Counter()
    is_cpu = False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        by_mask = name == "__getitem__" and isinstance(args[1], Remote) and args[1].dtype == torch.bool
        cls.counts.update(reads=name in READS or by_mask, attention=function is F.scaled_dot_product_attention)
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) if name == "cpu" else result


@pytest.fixture(autouse=True)
def lengths_are_remote_too(monkeypatch):
    def remote_pad(clips):
        batch, lengths = pad(clips)
        return batch, lengths.as_subclass(type(batch))

    for module in "encoders.beats", "train.augment":
        monkeypatch.setattr(f"espnet2_aac.{module}.pad", remote_pad)


def beats():
    return build_encoder("beats", {"checkpoint": None, "layer": 2, "sizes": tiny.BEATS_SIZES})


def waves(count):
    return [torch.from_numpy(tiny.noise(1 + 0.137 * clip, seed=clip)) for clip in range(count)]


def test_a_padded_batch_gives_each_clip_its_own_features():
    encoder = beats()
    together = extract_features(encoder, [wave.as_subclass(Remote) for wave in waves(4)])
    for found, wave in zip(together, waves(4), strict=True):
        torch.testing.assert_close(found.as_subclass(torch.Tensor), extract_features(encoder, [wave])[0])


def test_the_calls_of_a_raw_training_batch_do_not_grow_with_it():
    sizes = {"layers": 1, "heads": 2, "ffn_size": 16}
    conf = {"feats_type": "raw", "model_conf": {"width": 16}, "postencoder_conf": sizes, "decoder_conf": sizes}
    config = TrainConfig.from_conf(conf, "the test")
    model = CaptionModel(config.architecture([16], embedding_size=4, vocab_size=12))
    wrapper, counts = ESPnetAACModel(model, beats(), 8, config).train(), []
    for clips in 2, 8:
        texts = [torch.full((3 + clip,), 5) for clip in range(clips)]
        batch = [own.as_subclass(Remote) for own in (*pad(waves(clips)), *pad(texts), torch.arange(clips))]
        Remote.counts.clear()
        wrapper(*batch, embedding=torch.randn(clips, 4))
        counts.append(dict(Remote.counts))
    assert counts[0] == counts[1] and counts[0]["attention"] >= 2 and counts[0]["reads"] > 0


@torch.no_grad()
def test_the_sampler_reads_once_a_token():
    model = tiny.caption_model()
    encoded = model.encode(*pad([torch.randn(30 + clip, 8) for clip in range(6)]))
    stepper = model.decoder.start(
        Encoded(*(own.as_subclass(Remote) for own in (encoded.memory, encoded.lengths)), None)
    )
    stepper.tokens = stepper.tokens.as_subclass(Remote)
    Remote.counts.clear()
    found = sample(stepper, SampleConf(), range(6))
    assert Remote.counts["reads"] == max(len(sequence.tokens) for own in found for sequence in own)
