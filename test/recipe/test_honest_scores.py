"""A score says what it was measured on, however its model came to be decoded."""

import importlib
import shutil

import pytest

from espnet2_aac.data.datadir import read_data_dir, write_data_dir
from espnet2_aac.recipe.experiment import PLAN_FILE
from espnet2_aac.recipe.scoring import write_results

LEAK = "2 of the 4 clips of leaky have the same audio as clips of synth_train, which trained the model"
CHOICE = "1 of the 4 clips of leaky have the same audio as clips of synth_valid, which chose the model"


@pytest.fixture
def leaky(work):
    """A test set with copies of two training clips and one validation clip, under other names."""
    train, valid, test = (read_data_dir(work.root / "data" / f"synth_{name}") for name in ("train", "valid", "test"))
    clips = [
        type(clip)(f"c{n}", shutil.copy(clip.path, work.root / f"{n}.flac"), f"{n}.flac", clip.captions)
        for n, clip in enumerate([*train[:2], valid[0], test[0]])
    ]
    write_data_dir(work.root / "data/leaky", clips)
    work.experiment().save(work.exp / PLAN_FILE)
    return work


@pytest.mark.parametrize(
    ("first", "options"),
    [
        ("format_audio", {}),
        ("import_model", {}),
        ("import_model", {"tag": "both", "ensemble_tags": "tiny tiny"}),
        ("import_model", {"tag": "other", "inference_aac_model": "{zip}"}),
        ("format_audio", {"tag": "other", "pretrained_model": "{zip}", "train_set": "more"}),
        ("format_audio", {"tag": "other", "aac_args": "--init_param {zip}:decoder", "train_set": "more"}),
    ],
)
def test_clips_that_trained_or_chose_the_model_are_named_with_the_scores(leaky, tmp_path, first, options):
    packed = shutil.copy(leaky.exp / "model.zip", tmp_path)
    options = {key: value.format(zip=packed) for key, value in options.items()}
    options |= {"test_sets": "leaky", "inference_args": "--method beam --beam_conf max_length=7"}
    if "train_set" in options:
        write_data_dir(leaky.root / "data/more", read_data_dir(leaky.root / "data/synth_test")[1:])
        options |= {"mixup_source": "none", "finetune_args": "--max_epoch 1"}
    if packed in str(options):  # the model alone must know what it has heard
        for path in leaky.root / "data/synth_train", *leaky.root.glob("dump/*/*/synth_train"):
            shutil.rmtree(path)
    leaky.run(first, **options)
    experiment = leaky.experiment(**options)
    printed, folder = write_results(experiment), experiment.decode_dir("leaky")
    for text in printed, (experiment.folder / "RESULTS.md").read_text(), (folder / "scores.json").read_text():
        assert LEAK in text and CHOICE in text


def test_scores_on_other_clips_carry_no_caution_and_those_on_the_validation_set_do(work):
    work.run(score_valid="true")
    test, valid = (result.read()["system"] for result in work.outputs("score", score_valid="true"))
    assert test["cautions"] == [] and "not compared" not in str(test["departures"])
    assert valid["cautions"] == ["The set synth_valid chose the model, so scores on it are too high."]


def test_a_test_set_of_one_clip_gets_the_scores_that_it_can_have(work, monkeypatch):
    monkeypatch.setenv("AAC_JAVA", "no-java")
    write_data_dir(work.root / "data/single", read_data_dir(work.root / "data/synth_test")[:1])
    options = {"test_sets": "single", "metrics": "", "inference_args": "--method beam"}
    work.run("import_model", **options)
    assert work.run("score", **options) == ["score"], "the metric that failed is tried again"
    record = work.output("score", **options).read()
    assert record["rouge_l"] is not None and "cider_d" in record["not_computed"]
    assert "ROUGE-L" in write_results(work.experiment(**options))


def test_notes_typed_into_the_results_are_kept(work):
    write_results(work.experiment())
    (path := work.exp / "RESULTS.md").write_text(edited := path.read_text() + "My conclusions.\n")
    write_results(work.experiment())
    assert path.with_name("RESULTS.md.changed").read_text() == edited


def test_a_metric_that_failed_stops_nothing_and_is_tried_until_it_succeeds(work, monkeypatch):
    def out_of_memory(*_, **__):
        raise RuntimeError("out of memory")

    monkeypatch.setenv("AAC_JAVA", "no-java")
    with monkeypatch.context() as patch:
        patch.setattr(importlib.import_module("aac_metrics.functional.rouge_l"), "_rouge_l_update", out_of_memory)
        assert work.run("score", metrics="") == ["score"] == work.run("score", metrics="")
        assert "out of memory" in work.output("score", metrics="").read()["not_computed"]["rouge_l"]
    assert (work.run("score", metrics=""), work.run("score", metrics="")) == (["score"], [])
    assert work.output("score", metrics="").read()["rouge_l"] > 0
