"""The test that every audio encoder must pass. Users can run it on theirs."""

import torch
from torch import Tensor

from espnet2_aac.config import Conf
from espnet2_aac.encoders.base import build_encoder, extract_features, pad, portable_conf
from espnet2_aac.errors import AacError

_SECONDS = (3.0, 1.3, 2.1)


@torch.no_grad()
def check_encoder(name: str, conf: Conf | None = None) -> None:
    """Raise `AacError` unless the encoder's shapes and lengths are right, padding leaves a clip's features
    alone, and running it while frozen changes nothing."""

    def expect(condition: object, broken: str) -> None:
        if not condition:
            raise AacError(f"the encoder {name!r} breaks the contract: {broken}")

    encoder = build_encoder(name, conf or {})
    before = {key: value.clone() for key, value in encoder.state_dict().items()}
    generator = torch.Generator().manual_seed(0)
    waves = [0.1 * torch.randn(int(seconds * encoder.sample_rate), generator=generator) for seconds in _SECONDS]

    features, lengths, *_ = encoder(*pad(waves))
    expected = (len(waves), int(lengths.max()), encoder.output_size())
    expect(features.shape == expected, f"its output is {tuple(features.shape)}; lengths and size say {expected}")
    expect(not lengths.is_floating_point(), "its lengths are not integers")
    expect(lengths[0] > lengths[2] > lengths[1] > 0, "longer audio does not give more tokens")
    expect(not (lengths % getattr(encoder, "bands", 1)).any(), "its lengths are no multiples of its bands")

    alone = [extract_features(encoder, [wave])[0] for wave in waves]
    expect(all(clip.isfinite().all() for clip in alone), "its output is not finite")
    expect(extract_features(encoder, [torch.zeros_like(waves[0])])[0].isfinite().all(), "silence gives NaN")
    unchanged = all(torch.equal(value, before[key]) for key, value in encoder.state_dict().items())
    expect(unchanged, "its weights or buffers change in evaluation mode")
    expect(_close(extract_features(encoder, waves[:1])[0], alone[0]), "it is random in evaluation mode")
    for padded, length, clip in zip(features, lengths, alone, strict=True):
        expect(_close(padded[:length], clip), "a clip's features depend on its padding")

    rebuilt = build_encoder(name, portable_conf(encoder, conf or {}))
    rebuilt.load_state_dict(before)
    same = _close(extract_features(rebuilt, waves[:1])[0], alone[0])
    expect(same, "built again and given its state_dict, it computes other features")


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a - b).abs().max() <= 1e-4 * b.abs().max().clamp(min=1))
