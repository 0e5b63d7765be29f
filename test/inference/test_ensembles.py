import json
import zipfile

import pytest

from espnet2_aac import AacError, Captioner
from espnet2_aac.migrations import read_ranked
from espnet2_aac.model_io.load import load_model
from espnet2_aac.recipe.experiment import PLAN_FILE
from espnet2_aac.recipe.publishing import submit
from test.inference.conftest import repack
from test.support.tiny import noise

BRIEF = {"finetune_args": "--max_epoch 1", "mixup_source": "none"}
MEMBERS = {
    "tiny": {},
    "seed": {"aac_args": "--max_epoch 1 --seed 5", **BRIEF},
    "other": {  # another encoder at another rate, another width and another embedder
        "aac_args": "--max_epoch 1 --encoder test.support.toy:FrameEncoder --model_conf width=8 downsample_stride=2 "
        "max_steps=60 --embedder_conf size=8",
        **BRIEF,
    },
}
ENSEMBLE = {"tag": "", "ensemble_tags": "tiny seed other"}
FOLDER = "exp/ensemble_other_seed_tiny"


@pytest.fixture(scope="module")
def trained(finished, tmp_path_factory):
    work = finished.copy_to(tmp_path_factory.mktemp("ensemble") / "work")
    for tag, options in MEMBERS.items():
        work.run(last="finetune", tag=tag, **options)
        work.experiment(tag=tag, **options).save(work.root / "exp" / tag / PLAN_FILE)
    assert work.run(last="pack", **ENSEMBLE) == ["decode", "rerank", "score", "pack"]
    return work


def load(work, *tags, **options):
    models = [work.root / "exp" / tag for tag in tags]
    return Captioner.from_pretrained(models, allow_import=True, **{"fluency": False} | options)


@pytest.mark.parametrize("method", ["sample", "beam"])
def test_a_model_with_itself_gives_its_own_captions_and_order_changes_nothing(trained, method):
    def captions(*tags):
        return load(trained, *tags, method=method)(noise(2), 16000)

    assert captions("tiny", "tiny", "tiny") == captions("tiny")
    assert captions("tiny", "seed", "other") == captions("other", "tiny", "seed") != captions("tiny")


@pytest.mark.slow
def test_in_a_recipe_too_the_order_and_a_repeated_member_change_nothing(trained):
    assert trained.run(last="pack", tag="", ensemble_tags="seed other tiny") == []
    trained.run(tag="twice", ensemble_tags="tiny tiny")
    twice = trained.root / "exp/twice/decode/decode/synth_test"
    assert read_ranked(twice / "ranked.jsonl") == read_ranked(trained.decoded / "ranked.jsonl")


def test_a_packed_ensemble_gives_the_captions_of_stage_11_and_holds_a_shared_encoder_once(trained, finished):
    packed = trained.root / FOLDER / "model.zip"
    ranked = read_ranked(trained.root / FOLDER / "decode/decode/synth_test/ranked.jsonl")
    captioner = Captioner.from_pretrained(packed.parent, allow_import=True)
    for key, nbest in ranked.items():
        found = captioner(finished.root / f"data/synth_test/audio/{key}.flac")
        assert [c.text for c in found] == [h.text for h in nbest.hypotheses]
        assert [c.score for c in found] == pytest.approx([h.score for h in nbest.hypotheses], abs=1e-4)
    assert sum(name.endswith("encoder.safetensors") for name in zipfile.ZipFile(packed).namelist()) == 2

    trained.run(tag="imported", inference_aac_model=str(packed), **MEMBERS["other"])  # whose config allows its imports
    assert read_ranked(trained.root / "exp/imported/decode/decode/synth_test/ranked.jsonl") == ranked
    with pytest.raises(AacError, match="an ensemble of 3 models, and training starts from one"):
        trained.run(tag="tuned", pretrained_model=str(packed))


def test_each_member_reads_its_own_dump(trained, monkeypatch):
    monkeypatch.setattr("espnet2_aac.recipe.decoding.encode_clips", None)
    assert "decode" in trained.run(last="decode", **ENSEMBLE, inference_tag="beam", inference_args="--method beam")


def test_an_ensemble_is_compared_and_submitted(trained, cli):
    options = ENSEMBLE | {"submission_set": "synth_test"}
    with zipfile.ZipFile(submit(trained.experiment(**options), [])) as archive:
        [meta] = [archive.read(name).decode() for name in archive.namelist() if name.endswith(".yaml")]
    models = [load_model(trained.root / "exp" / tag, True) for tag in MEMBERS]
    learnable = sum(parameter.numel() for model in models for parameter in model.model.parameters())
    assert f"learnable_parameters: {learnable}\n" in meta
    assert f"frozen_parameters: {sum(model.card.encoder.parameters for model in models[1:])}\n" in meta

    assert "other seed tiny" in cli("compare", trained.exp, trained.root / FOLDER).out
    scores = json.loads((trained.root / FOLDER / "decode/decode/synth_test/scores.json").read_text())
    notes = scores["system"]["departures"]
    assert notes[0] == "An ensemble of 3 models: other, seed, tiny."
    assert any(note.startswith("other: Model: the encoder test.support.toy:FrameEncoder") for note in notes)


def test_members_with_other_tokens_are_refused(trained, tmp_path):
    packed = trained.exp / "model.zip"
    tokenizer = json.loads(zipfile.ZipFile(packed).read("tokenizer.json"))
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["and"] = vocab["and"], vocab["a"]
    swapped = repack(packed, tmp_path / "swapped.zip", tokenizer=json.dumps(tokenizer))
    with pytest.raises(AacError, match="model.zip and .*swapped.zip .* the same ids stand for different tokens"):
        Captioner.from_pretrained([packed, swapped], allow_import=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ensemble_tags": "tiny sead"}, r"no such experiment \(closest: 'seed'\)"),
        ({"ensemble_tags": "tiny"}, "two tags or more"),
        ({"tag": "tiny"}, "a --tag of its own"),
        ({"inference_aac_model": "9epoch.pth"}, "other/finetune/9epoch.pth: no such checkpoint"),
        ({"inference_aac_model": "some/model.zip"}, "each member's checkpoint"),
        ({"inference_args": "--embedder hashed_words"}, "other and seed were trained with different embedders"),
    ],
)
def test_a_recipe_refuses_with_the_reason(trained, options, message):
    with pytest.raises(AacError, match=message):
        trained.run(**ENSEMBLE | options)


def test_settings_in_which_packed_members_differ_are_the_papers(trained, tmp_path, caplog):
    packed = trained.exp / "model.zip"
    beam = repack(packed, tmp_path / "beam.zip", lambda card: card["inference"].update(method="beam"))
    first, second = (Captioner.from_pretrained(pair, allow_import=True) for pair in ([packed, beam], [beam, packed]))
    assert first(noise(2), 16000) == second(noise(2), 16000)
    assert sum(c.count for c in first(noise(1), 16000)) == 8 and "differ in 'method'" in caplog.text
