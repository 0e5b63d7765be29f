"""The model that runs is the one that was asked for, and a harmless change does not block it."""

import shutil
import sys
import zipfile

import pytest

from espnet2_aac.errors import AacError
from espnet2_aac.model_io.files import locate_model, readers
from espnet2_aac.recipe.experiment import PLAN_FILE
from espnet2_aac.recipe.model_source import ModelSource

TERM = """
class Term:
    def __init__(self, table: str):
        self.table = table

    def __call__(self, forward):
        return forward.logits.mean() * 0
"""
ENCODER = """
from test.support.toy import FrameEncoder

class Encoder(FrameEncoder):
    def forward(self, wave, lengths):
        return super().forward(2 * wave, lengths)
"""


def test_an_experiments_folder_means_its_last_finished_phase(work):
    shutil.copytree(work.exp / "finetune", work.exp / "reward", symlinks=True)
    assert locate_model(work.exp).parent.name == "reward"
    (work.exp / "reward/summary.json").unlink()
    assert locate_model(work.exp).parent.name == "finetune"
    for path in "finetune/summary.json", "model.zip":
        (work.exp / path).unlink()
    with pytest.raises(AacError, match="training has not finished"):
        locate_model(work.exp)


def test_a_member_stays_its_reward_model_after_a_run_without_the_reward_config(work):
    shutil.copytree(work.exp / "finetune", work.exp / "reward", symlinks=True)
    work.experiment().save(work.exp / PLAN_FILE)
    [first, _] = ModelSource(work.experiment(tag="both", ensemble_tags="tiny tiny")).models
    assert first.weights.parent.name == "reward"


def test_a_plug_ins_comments_block_nothing_and_its_input_file_counts(work, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tabled", raising=False)
    (source := tmp_path / "tabled.py").write_text(TERM)
    (table := tmp_path / "labels.tsv").write_text("dog")
    term = f"--max_epoch 1 --losses tabled:Term=1 --losses_conf tabled:Term.table={table}"
    options = {"first": "finetune", "last": "finetune", "tag": "new", "pretrain_tag": "tiny", "finetune_args": term}
    assert work.run(**options) == ["finetune"]
    source.write_text(f"# a comment\n{TERM}")
    table.write_text("dog")
    assert work.run(**options) == []
    table.write_text("cat")
    with pytest.raises(AacError, match="labels.tsv has changed"):
        work.run(**options)


def test_packing_the_same_weights_again_leaves_what_started_from_them_current(work):
    packed = work.exp / "model.zip"
    tuned = {"last": "finetune", "tag": "tuned", "pretrained_model": str(packed), "finetune_args": "--max_epoch 1"}
    imported = {"first": "import_model", "last": "decode", "tag": "imported", "inference_aac_model": str(packed)}
    assert "finetune" in work.run(**tuned) and "decode" in work.run(**imported)
    before = packed.read_bytes()
    work.run("pack", "pack", inference_args="--seed 7")
    assert packed.read_bytes() != before
    assert work.run(**tuned) == [] and work.run(**imported) == ["import_model"]


@pytest.mark.parametrize("option", ["pretrained_model", "inference_aac_model"])
def test_stage_13_refuses_to_replace_the_model_that_its_run_reads(work, option):
    (folder := work.root / "exp/mine").mkdir()
    shutil.copy(work.exp / "model.zip", folder)
    with pytest.raises(AacError, match=f"would replace this file, which is the run's own --{option}"):
        work.run(last="pack", tag="mine", **{option: str(folder / "model.zip")})
    assert (folder / "model.zip").read_bytes() == (work.exp / "model.zip").read_bytes()
    assert not (folder / "finetune").exists(), "it is refused before any training"


def test_stage_13_keeps_a_zip_that_it_did_not_write(work):
    (work.exp / "model.zip").write_bytes(b"a person's file")
    work.run("pack", "pack")
    assert (work.exp / "model.zip.changed").read_bytes() == b"a person's file"
    assert zipfile.is_zipfile(work.exp / "model.zip")


def test_a_tag_that_trains_on_a_set_keeps_the_lossless_features_that_another_decodes(work):
    other = {"last": "dump_features", "tag": "other", "test_sets": "synth_train"}
    assert "dump_features" in work.run(**other)
    assert work.run(last="dump_features") == [] == work.run(**other)


def test_scores_report_what_was_trained_and_not_what_a_later_run_typed(work):
    trained = work.output("score").read()["system"]["settings"]
    typed = {"aac_args": "--optim_conf lr=0.5", "finetune_args": "--max_epoch 9", "inference_tag": "later"}
    others = {"mixup_count": "99", "train_set": "synth_valid", "pretrain_tag": "absent"}
    work.run("decode", **typed, **others)
    assert work.output("score", **typed, **others).read()["system"]["settings"] == trained
    for path in [*work.exp.glob(f"*/{PLAN_FILE}"), work.exp / "decode/later/synth_test/scores.json"]:
        path.unlink()  # as if an older release had trained it
    work.run("score", **typed)
    assert work.output("score", **typed).read()["system"]["settings"] == trained


def test_two_models_that_one_tag_imports_never_replace_each_other(work):
    first, second = (
        {"tag": "other", "inference_aac_model": str(work.exp / phase)} for phase in ("pretrain", "finetune")
    )
    work.run("import_model", "import_model", **first)
    weights = ModelSource(work.experiment(**first)).models[0].weights  # which a job is about to load
    before, folder = weights.read_bytes(), work.root / "exp/other"
    work.run("import_model", "import_model", **second)
    assert weights.read_bytes() == before != locate_model(folder).read_bytes()
    assert work.run("decode", "decode", **first) == ["decode"]
    assert work.run("import_model", "import_model", **first) == [] and locate_model(folder).read_bytes() == before


@pytest.mark.parametrize("is_copy", [False, True])
def test_an_import_in_a_plain_folder_still_serves(work, is_copy):
    options = {"tag": "other", "inference_aac_model": str(work.exp / "model.zip")}
    work.run("import_model", "decode", **options)
    stored = (link := work.root / "exp/other/imported").resolve()
    link.unlink()
    (shutil.copytree if is_copy else shutil.move)(stored, link)  # `cp -L` does one, an older release left the other
    assert work.run("rerank", "rerank", **options) == ["rerank"]
    assert work.run("import_model", "rerank", **options) == []
    assert locate_model(link.parent).parent == link


def test_a_tags_folder_means_the_ensemble_that_it_imported_last(work):
    work.experiment().save(work.exp / PLAN_FILE)
    work.run("pack", "pack", tag="both", ensemble_tags="tiny tiny")
    work.run("import_model", "pack", tag="other", inference_aac_model=str(work.exp / "model.zip"))
    work.run("import_model", "import_model", tag="other", inference_aac_model=str(work.root / "exp/both/model.zip"))
    assert len(readers(locate_model(work.root / "exp/other"))) == 2


def test_packing_an_imported_members_zip_again_does_not_block_its_ensemble(work):
    imported = {"tag": "other", "inference_aac_model": str(work.exp / "model.zip")}
    ensemble = {"first": "import_model", "last": "decode", "tag": "both", "ensemble_tags": "tiny other"}
    for experiment in work.experiment(), work.experiment(**imported):
        experiment.save(experiment.folder / PLAN_FILE)
    work.run("import_model", "import_model", **imported)
    assert "decode" in work.run(**ensemble)
    work.run("pack", "pack", inference_args="--seed 7")
    assert work.run(**ensemble) == ["import_model"]


@pytest.mark.parametrize(("phase", "args"), [("pretrain", "aac_args"), ("finetune", "finetune_args")])
def test_a_tag_never_trains_another_tags_phase_for_more_epochs(work, phase, args):
    longer = {"last": phase, args: "--max_epoch 4"}
    sharing = longer | {"tag": "other", f"{phase}_tag": "tiny"}
    with pytest.raises(AacError, match="max_epoch was . and is now 4.*with --tag tiny"):
        work.run(**sharing)
    assert work.run(last="finetune") == []
    assert work.run(**longer) == [phase] and phase not in work.run(**sharing)


def test_a_change_in_the_code_of_a_models_plug_in_makes_its_decoding_stale(work, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "scaled", raising=False)
    (source := tmp_path / "scaled.py").write_text(ENCODER)
    args = "--max_epoch 1 --encoder scaled:Encoder --model_conf downsample_stride=3"
    options = {"tag": "own", "aac_args": args, "finetune_args": "--max_epoch 1", "mixup_source": "none"}
    work.run(last="decode", **options)
    source.write_text(f"# a comment\n{ENCODER}")
    assert work.run("decode", "decode", **options) == []
    source.write_text(ENCODER.replace("2 * wave", "3 * wave"))
    assert work.run("decode", "decode", **options) == ["decode"]
