"""Stage 1's report, RESULTS.md, the submission and the ablation, on the tiny experiment."""

import csv
import io
import shutil
import zipfile
from collections import namedtuple
from functools import partial

import pytest
import yaml

from espnet2_aac.corpora.survey import Survey
from espnet2_aac.errors import AacError
from espnet2_aac.recipe import disk, results
from espnet2_aac.recipe.experiment import PLAN_FILE
from espnet2_aac.recipe.preflight import Preflight
from espnet2_aac.recipe.scoring import Scoring
from espnet2_aac.recipe.steps import build_step
from espnet2_aac.recipe.submitting import check_submission, submit
from espnet2_aac.recipe.variants import variant_of
from espnet2_aac.store.load import load_model
from espnet2_aac.train.summary import read_summary

TEMPLATE = """
submission: {label: Example_1, name: My system, authors: [{lastname: Example}]}
system:
  complexity: {learnable_parameters: 1, total_parameters: 2}
results:
  development_testing: {CIDEr: 0.99, SPIDEr-FL: 0.99, remark: kept}
  development_validation: {CIDEr: 0.5}
"""


def test_stage_1_reports_every_problem_at_once(work, tmp_path, monkeypatch):
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**9))
    experiment = work.experiment(
        tag="new",
        aac_args=f"--encoder_conf checkpoint={tmp_path}/beats.pt sizes=null --optim_conf rate=1 --embedder nothing",
        inference_args=f"--fluency true --fluency_detector {tmp_path}/fense.ckpt",
        mixup_source="published",
        mixup_file=str(tmp_path / "mixups.json"),
        mixup_count="500000",
    )
    with pytest.raises(AacError) as raised:
        Preflight(experiment, Survey(["no Clotho"]), "none found").run()
    for problem in (
        "no Clotho",
        "GPU: none found",
        "beats.pt",
        "unknown embedder",
        "'rate'",
        "mixups.json",
        "fense.ckpt",
        "of disk",
    ):
        assert problem in str(raised.value)


def test_stage_1_warns_of_metrics_and_refuses_those_asked_for(work, monkeypatch, caplog):
    monkeypatch.setenv("AAC_JAVA", "no-java")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Preflight(work.experiment(metrics=""), Survey(), None).run()
    assert "will not compute METEOR, SPICE, SPIDEr, SPIDEr-FL: no Java" in caplog.text
    with pytest.raises(AacError, match="METEOR cannot be computed"):
        Preflight(work.experiment(metrics="meteor"), Survey(), None).run()


def test_results_state_versions_and_every_departure(work):
    printed = results.write_results(work.experiment())
    text = (work.exp / "RESULTS.md").read_text()
    assert "CIDEr-D" in printed and "Paper" not in printed
    for expected in (
        "Commit: ",
        "torch 2.",
        "encoder is untrained",
        "model_conf.width 16 (paper: 768)",
        "No AudioCaps",
        "joined by a rule",
        "dumped features",
        "No fluency filter",
        "max_epoch 3 (paper: 40)",
        "candidates 8 (paper: 50)",
        "Oracle CIDEr-D",
    ):
        assert expected in text


def test_the_papers_figures_stand_beside_the_whole_evaluation_split_only(finished, tmp_path):
    record = Scoring(finished.experiment()).read("synth_test")
    assert "50.6" not in results._table(tmp_path / "clotho_evaluation", record | {"cider_d": 0})
    assert "| 50.6 " in results._table(tmp_path / "clotho_evaluation", record | {"per_clip": range(1045)})


def test_a_submission_has_each_systems_output_and_its_filled_template(work, tmp_path):
    shutil.copytree(work.root / "data/synth_valid", work.root / "data/blind")
    (work.root / "data/blind/captions").unlink()
    (tmp_path / "meta.yaml").write_text(TEMPLATE), (tmp_path / "report.pdf").write_bytes(b"%PDF")
    options = {
        "submission_set": "blind",
        "submission_label": "Name_Lab_task6",
        "submission_template": str(tmp_path / "meta.yaml"),
    }
    second = {"tag": "beam", "inference_aac_model": str(work.exp / "model.zip"), "inference_args": "--method beam"}
    work.run(**second)
    for system in work.experiment(), work.experiment(**second):
        system.save(system.folder / PLAN_FILE)
        for name in "format_for_decoding", "decode", "rerank":
            build_step(name, system, ["blind"]).run()

    experiment = work.experiment(**options, submission_report=str(tmp_path / "report.pdf"))
    with zipfile.ZipFile(submit(experiment, ["tiny", "beam"])) as package:
        assert len(package.namelist()) == 5 and package.read("task6/Name_Lab_task6.technical_report.pdf") == b"%PDF"
        rows = list(
            csv.DictReader(io.StringIO(package.read("task6/Name_Lab_task6_2/Name_Lab_task6_2.output.csv").decode()))
        )
        meta = yaml.safe_load(package.read("task6/Name_Lab_task6_1/Name_Lab_task6_1.meta.yaml"))
    assert [row["file_name"] for row in rows] == [f"synth_valid-0000{i}.flac" for i in range(6)]
    trained = load_model(work.exp, allow_import=True)
    learnable, frozen = (sum(p.numel() for p in part.parameters()) for part in (trained.model, trained.encoder))
    assert meta["submission"] == {
        "label": "Name_Lab_task6_1",
        "name": "My system",
        "authors": [{"lastname": "Example"}],
    }
    assert meta["system"]["complexity"] == {"learnable_parameters": learnable, "total_parameters": learnable + frozen}
    cider = round(Scoring(experiment).read("synth_test")["cider_d"], 4)
    assert meta["results"] == {
        "development_testing": {"CIDEr": cider, "SPIDEr-FL": None, "remark": "kept"},
        "development_validation": {"CIDEr": 0.5},
    }
    with pytest.raises(AacError, match="up to 4"):
        check_submission(experiment, list("abcde"))


def test_the_ablation_shares_dumps_matches_updates_and_marks_rows_that_did_not_run(work):
    def variant(model, method):
        return variant_of(work.experiment(), model, method)

    runs = [
        ("full", "sample"),
        ("full", "beam"),
        ("no_mixup", "sample"),
        ("no_mixup", "beam"),
        ("no_embedding", "beam"),
    ]
    done = [work.run(last="decode", experiment=partial(variant, *run)) for run in runs]
    trained = ["check_model", "pretrain", "finetune", "decode"]
    assert done == [[], ["decode"], trained, ["decode"], trained]
    full, without = (
        yaml.safe_load((work.root / f"exp/{tag}/pretrain/train.yaml").read_text()) for tag in ("tiny", "tiny_no_mixup")
    )
    assert (without["train_set"], without["epoch_clips"], without["max_epoch"]) == (
        ["synth_train"],
        12,
        full["max_epoch"],
    )
    assert "train.loss_infonce" not in read_summary(work.root / "exp/tiny_no_embedding/finetune").history[0]
    with pytest.raises(AacError, match="encoder reranking is not possible"):
        work.run("decode", experiment=partial(variant, "no_embedding", "sample"))

    build_step("ablation", work.experiment()).run()
    table = (work.exp / "ABLATION.md").read_text()
    assert table.count("\n| ") == 12 and table.count("| not run") == 2 and "same number of updates" in table
    assert build_step("ablation", work.experiment()).pending() == 0
