import zipfile

import librosa
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from espnet2_aac.encoders.base import build_encoder, extract_features
from espnet2_aac.errors import AacError
from test.support.tiny import noise

MEL = librosa.filters.mel(sr=32000, n_fft=1024, n_mels=64, fmin=50, fmax=14000).T


def published_state():
    """The names and shapes of Cnn14_mAP=0.431.pth, with 2 channels in place of 64."""
    torch.manual_seed(0)

    def norm(name, size, mean=0.0, variance=1.0):
        statistics = {"running_mean": mean + 0.1 * torch.randn(size), "running_var": variance + torch.rand(size)}
        own = {"weight": 1 + torch.rand(size), "bias": torch.rand(size), "num_batches_tracked": torch.tensor(9)}
        return {f"{name}.{key}": value for key, value in (statistics | own).items()}

    state = {f"spectrogram_extractor.stft.conv_{part}.weight": torch.zeros(513, 1, 1024) for part in ("real", "imag")}
    state |= {"logmel_extractor.melW": torch.from_numpy(MEL), **norm("bn0", 64, -20, 100)}
    for block in range(1, 7):
        for index, inputs in (1, 2 ** (block - 1)), (2, 2**block):
            state[f"conv_block{block}.conv{index}.weight"] = torch.randn(2**block, inputs, 3, 3) / (3 * inputs**0.5)
            state |= norm(f"conv_block{block}.bn{index}", 2**block)
    return state | {f"{name}.{kind}": torch.zeros(4) for name in ("fc1", "fc_audioset") for kind in ("weight", "bias")}


def test_equals_a_plain_computation_from_librosas_spectrogram(tmp_path):
    state, wave = published_state(), noise(3, 32000)
    torch.save(
        {"iteration": 1, "model": state, "sampler": {"indexes": np.arange(3), "queue": [np.int64(1)]}},
        tmp_path / "new.pth",
    )
    with zipfile.ZipFile(tmp_path / "new.pth") as new, zipfile.ZipFile(tmp_path / "cnn14.pth", "w") as old:
        for name in new.namelist():  # as numpy 1 pickled it
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))

    def norm(x, name):
        return F.batch_norm(x, *(state[f"{name}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")))

    power = np.abs(librosa.stft(wave, n_fft=1024, hop_length=320, pad_mode="reflect")) ** 2
    x = norm(torch.from_numpy(librosa.power_to_db(power.T @ MEL, top_db=None)), "bn0")[None, None]
    for block in range(1, 7):
        for index in 1, 2:
            x = norm(
                F.conv2d(x, state[f"conv_block{block}.conv{index}.weight"], padding=1), f"conv_block{block}.bn{index}"
            ).relu()
        x = F.avg_pool2d(x, 2 if block < 6 else 1)

    encoder = build_encoder("cnn14", {"checkpoint": str(tmp_path / "cnn14.pth")})
    features = extract_features(encoder, [torch.from_numpy(wave)])[0]
    assert features.shape == (9, 64)  # a frame every 0.32 s
    torch.testing.assert_close(features, x[0].mean(2).T, atol=1e-3, rtol=1e-3)


def test_a_missing_tensor_is_refused(tmp_path):
    del (state := published_state())["conv_block4.bn2.running_var"]
    torch.save({"model": state}, tmp_path / "cnn14.pth")
    with pytest.raises(AacError, match=r"missing: 'blocks\.3\.bn2\.running_var'"):
        build_encoder("cnn14", {"checkpoint": str(tmp_path / "cnn14.pth")})


def test_channels_that_are_not_the_checkpoints_are_refused(tmp_path):
    torch.save({"model": published_state()}, tmp_path / "cnn14.pth")
    with pytest.raises(AacError, match="channels is 8, but .* has 2"):
        build_encoder("cnn14", {"checkpoint": str(tmp_path / "cnn14.pth"), "channels": 8})
