"""Several encoders and layers: a dump for each stream, and a trained fusion."""

import json
import zipfile

import numpy as np
import pytest
import torch

from espnet2_aac import Captioner
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.encoders.streams import join_streams
from espnet2_aac.errors import AacError
from espnet2_aac.migrations import read_ranked
from espnet2_aac.model.caption_model import CaptionModel
from test.support.tiny import BEATS_SIZES
from test.support.work import Work, snapshot

BEATS = {"encoder": "beats", "encoder_conf": {"checkpoint": None, "layer": 1, "sizes": BEATS_SIZES}}
FRAMES = {"encoder": "test.support.toy:FrameEncoder"}  # at 8 kHz, where BEATs has 16


def options(fusion, *streams):
    listed = json.dumps(streams, separators=(",", ":"))
    return {"tag": "fused", "aac_args": f"--encoder streams --encoder_conf 'streams={listed}' --fusion {fusion}"}


def scores(candidates):
    return {candidate.text: candidate.log_prob for candidate in candidates}


@pytest.fixture(scope="module")
def fused(finished, tmp_path_factory):
    work = finished.copy_to(tmp_path_factory.mktemp("streams") / "work")
    work.options = work.options | options("time", BEATS, FRAMES)
    before = {shards: snapshot(shards) for shards in work.root.glob("dump/feats/*/*/shards")}
    work.run(last="pack")
    assert len(before) == 4 and all(snapshot(shards) == before[shards] for shards in before), (
        "BEATs is not dumped again"
    )
    return work


def test_each_stream_has_its_own_rate_and_dump(fused):
    assert sorted(path.name for path in (fused.root / "dump/raw").iterdir()) == ["16000", "8000"]
    assert len(list((fused.root / "dump/feats").iterdir())) == 2
    assert fused.run(last="pack") == []
    assert fused.run(last="dump_mixup_features", **options("features", FRAMES, BEATS) | {"tag": "swapped"}) == [
        "load_parts",
        "check_model",
    ]


def test_a_packed_model_captions_audio_as_the_recipe_did_from_its_dumps(fused, tmp_path):
    packed, decoded = fused.root / "exp/fused/model.zip", fused.root / "exp/fused/decode/decode/synth_test"
    lists, clip = read_ranked(decoded / "ranked.jsonl"), fused.experiment().workspace.clips("synth_test")[0]
    captioner = Captioner.from_pretrained(packed, device="cpu", allow_import=True)
    assert scores(captioner(clip.path)) == pytest.approx(scores(lists[clip.id].hypotheses), abs=1e-5)

    (tmp_path / "data").symlink_to(fused.root / "data")
    (elsewhere := Work(tmp_path, fused.options | {"inference_aac_model": str(packed)})).run(last="rerank")
    again = read_ranked(elsewhere.experiment().decode_dir("synth_test") / "ranked.jsonl")
    assert scores(again[clip.id].hypotheses) == pytest.approx(scores(lists[clip.id].hypotheses), abs=1e-5)


@pytest.mark.parametrize("name", ["streams", "espnet2_aac.encoders.streams:Streams"])
def test_a_streams_class_is_imported_only_with_leave(fused, tmp_path, name):
    with zipfile.ZipFile(fused.root / "exp/fused/model.zip") as old, zipfile.ZipFile(tmp_path / "m.zip", "w") as new:
        card = json.loads(old.read("model.json"))
        card["encoder"]["name"], card["embedder"]["name"] = name, "hashed_words"
        for member in old.namelist():
            new.writestr(member, json.dumps(card) if member == "model.json" else old.read(member))
    with pytest.raises(AacError, match=r"FrameEncoder.*--allow-import"):
        Captioner.from_pretrained(tmp_path / "m.zip")


def test_the_layers_of_one_encoder_are_fused_in_the_training_loop(work):
    changes = {"tag": "layers", "feats_type": "raw", "aac_args": "--encoder_conf layer=[1,2] --fusion features"}
    work.run(last="pretrain", mixup_source="none", **changes)
    assert work.experiment(**changes).workspace.architecture.fusion.sizes == (16, 16)


def test_other_streams_are_brought_to_the_first_ones_steps_and_bands():
    first = torch.arange(4.0)[:, None]  # 2 steps of 2 bands
    finer = torch.tensor([[1.0], [3], [10], [20]])  # 4 steps
    same_bands, more_bands = torch.tensor([[5.0], [7]]), torch.tensor([[0.0], [3], [6], [1], [1], [1]])
    joined = join_streams([first, finer, same_bands, more_bands], [2, 1, 2, 3])
    np.testing.assert_array_equal(joined.T, [[0, 1, 2, 3], [2, 2, 15, 15], [5, 7, 5, 7], [3, 3, 1, 1]])


def model(fusion):
    sizes = {"layers": 1, "heads": 2, "ffn_size": 8}
    conf = {"model_conf": {"width": 8, "max_steps": 5, "embedding_hidden_size": 8}, "fusion": fusion}
    config = TrainConfig.from_conf(conf | {"postencoder_conf": sizes, "decoder_conf": sizes}, "the test")
    return CaptionModel(config.architecture([3, 4], vocab_size=8)).eval()


@pytest.mark.parametrize(("fusion", "steps"), [("features", [5, 2]), ("time", [10, 4])])
def test_a_fusion_hears_every_stream_at_any_scale_and_no_padding(fusion, steps):
    torch.manual_seed(0)
    fusing, tokens, lengths = model(fusion), torch.randn(2, 18, 7, requires_grad=True), torch.tensor([18, 7])
    encoded = fusing.encode(tokens, lengths)
    assert encoded.lengths.tolist() == steps
    louder = tokens[1:, :7] * torch.tensor([10.0] * 3 + [100.0] * 4)
    alone = fusing.encode(louder, lengths[1:]).memory[0]
    torch.testing.assert_close(alone, encoded.memory[1, : steps[1]], atol=1e-2, rtol=0)
    encoded.embedding.sum().backward()
    assert tokens.grad.abs().sum((0, 1)).all()


class Unstretched(torch.nn.Module):
    def __init__(self, sizes, model_conf):
        super().__init__()
        self.project = torch.nn.Linear(sum(sizes), model_conf.width)

    def forward(self, streams, lengths):
        return self.project(torch.cat(streams, dim=2)), lengths


def test_a_fusion_of_ones_own_is_held_to_the_models_steps():
    fusing = model(f"{__name__}:Unstretched")
    assert fusing.encode(torch.zeros(1, 5, 7), torch.tensor([5])).memory.shape == (1, 5, 8)
    with pytest.raises(AacError, match=r"the fusion gives \(1, 6, 8\), and the model takes up to 5 steps"):
        fusing.encode(torch.zeros(1, 6, 7), torch.tensor([6]))


@pytest.mark.parametrize(
    ("streams", "message"),
    [([BEATS], "at least two"), ([BEATS, {"encoder": "streams"}], "cannot be"), ([BEATS, {"name": "cnn14"}], "name")],
)
def test_a_bad_list_of_streams_is_refused(streams, message):
    with pytest.raises(AacError, match=message):
        TrainConfig.from_conf({"encoder": "streams", "encoder_conf": {"streams": streams}}, "train.yaml")
