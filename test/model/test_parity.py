"""The whole model against a composition of ESPnet's and transformers' modules. It needs no outside data."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from espnet2_aac.config.inference import BeamConf
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.decode.beam import beam_search
from espnet2_aac.decode.search import force
from espnet2_aac.encoders.base import extract_features, pad
from espnet2_aac.model.losses import Forward
from espnet2_aac.model_io.load import load_model
from espnet2_aac.train.objective import Objective
from test.support import stock, tiny

CAPTIONS = ["a low hum", "a tone beeps and then a low hum", "a tone"]
WAVES = [
    torch.from_numpy(tiny.noise(1.0)),
    0.3 * torch.sin(torch.arange(30000) / 3) + torch.from_numpy(tiny.noise(1.875, seed=1)) / 3,
    torch.from_numpy(tiny.noise(2.5, seed=2)) * torch.linspace(0.1, 3, 40000),
]
CAPTION_EMBEDDINGS = torch.randn(3, 6, generator=torch.Generator().manual_seed(0))
RESULTS = {"features", "audio_embeddings", "log_probs", "cross_entropy", "info_nce", "beam_tokens"}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A release's folder, and what the stock modules compute from it, one clip at a time."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("release")
    tokenizer = AutoTokenizer.from_pretrained(tiny.write_tokenizer(folder / "tokenizer"))
    model = stock.StockRelease(folder, len(tokenizer))
    features, memories, embeddings = zip(*map(model, WAVES), strict=True)
    targets = [torch.tensor([*tokenizer.encode(caption, add_special_tokens=False), 2]) for caption in CAPTIONS]
    with torch.no_grad():
        logits = [  # given labels, BART shifts them behind its start token
            model.bart(encoder_outputs=(memory,), labels=target[None]).logits[0]
            for memory, target in zip(memories, targets, strict=True)
        ]
    cosines = F.cosine_similarity(torch.stack(embeddings)[:, None], CAPTION_EMBEDDINGS, dim=2) / 0.5
    beam = {"num_beams": 4, "early_stopping": True, "min_length": 5, "max_length": 100, "no_repeat_ngram_size": 3}
    beams = [
        model.bart.generate(encoder_outputs=stock.BaseModelOutput(last_hidden_state=memory), **beam)[0, 1:]
        for memory in memories
    ]
    assert len({tuple(tokens.tolist()) for tokens in beams}) > 1, "the captions depend on the audio"
    return folder, {
        "features": torch.cat(features),
        "audio_embeddings": torch.stack(embeddings),
        "log_probs": torch.stack([-F.cross_entropy(*pair) for pair in zip(logits, targets, strict=True)]),
        "cross_entropy": F.cross_entropy(torch.cat(logits), torch.cat(targets), label_smoothing=0.1),
        "info_nce": -(cosines.log_softmax(0).diag().mean() + cosines.log_softmax(1).diag().mean()) / 2,
        "beam_tokens": torch.cat(beams),
    }


def load(folder):
    with pytest.MonkeyPatch.context() as patch:  # the release names no tokenizer, and BART's is on the hub
        patch.setattr(TrainConfig, "tokenizer", str(folder / "tokenizer"))
        return load_model(folder)


@torch.no_grad()
def differences(trained, expected):
    """The names of the results in which our model, run on one padded batch, differs from the stock one."""
    model, features = trained.model, extract_features(trained.encoder, WAVES)
    encoded, targets = model.encode(*pad(features)), list(map(trained.tokenizer.encode, CAPTIONS))
    forced = model.decoder.teacher_force(encoded.memory, encoded.lengths, *pad(list(map(torch.tensor, targets))))
    losses = Objective(TrainConfig())(Forward(model, encoded, *forced, None, None, CAPTION_EMBEDDINGS))
    beams = beam_search(model.decoder.start(encoded), BeamConf())
    log_probs = [force([model], [clip], [target])[0][0] for clip, target in zip(features, targets, strict=True)]
    found = {
        "features": torch.cat(features),
        "audio_embeddings": encoded.embedding,
        "log_probs": torch.tensor(log_probs),
        "cross_entropy": losses["loss_ce"],
        "info_nce": losses["loss_infonce"],
        "beam_tokens": torch.tensor([token for best, *_ in beams for token in best.tokens]),
    }
    return {
        name
        for name in RESULTS
        if found[name].shape != expected[name].shape or not (found[name] - expected[name]).abs().max() < 2e-4
    }


def test_features_embeddings_log_probabilities_losses_and_beams_are_the_stock_ones(release):
    folder, expected = release
    assert differences(load(folder), expected) == set()


@pytest.mark.parametrize(
    ("constant", "value", "changed"),
    [
        ("encoders.beats._FBANK_MEAN", 15.0, {"features", "audio_embeddings", "log_probs"}),
        ("model.caption_model.POSITION_OFFSET", 0, {"log_probs", "cross_entropy", "beam_tokens"}),
    ],
)
def test_the_comparison_notices_a_changed_constant(release, monkeypatch, constant, value, changed):
    folder, expected = release
    trained = load(folder)
    monkeypatch.setattr(f"espnet2_aac.{constant}", value)
    assert differences(trained, expected) >= changed


def test_the_comparison_notices_another_layer_of_beats(release, tmp_path):
    folder = shutil.copytree(release[0], tmp_path / "release")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"encoder_repr_layer_idx": 11}))
    assert differences(load(folder), release[1]) >= RESULTS - {"beam_tokens"}
