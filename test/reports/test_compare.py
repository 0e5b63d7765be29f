import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from espnet2_aac.reports.settings import differing
from espnet2_aac.reports.stored import read_runs
from test.reports.runs import BEAM
from test.support.tiny import ROOT

NO_INFONCE = {f"{phase}.loss_conf.infonce_weight": 0.0 for phase in ("pretrain", "finetune")}


@pytest.fixture
def rows(cli):
    def run(*words):
        (table,) = json.loads(cli("compare", *words, "--json").out)["tables"]
        return {row["name"]: row for row in table["rows"]}

    return run


def stored(folder):
    return json.loads((folder / "scores.json").read_text())


def test_a_sweep_becomes_one_row_a_system_with_the_settings_that_differ(runs, rows, cli):
    hybrid = []
    for seed in 9, 10, 11:
        runs.add(f"seed{seed}", "beam", seed, 0.2, BEAM | {"inference.rerank_conf.encoder": seed})  # of no effect
        hybrid.append(runs.add(f"seed{seed}", "hybrid", seed, 0.9, {"finetune.num_workers": seed}))
        runs.add(f"seed{seed}", "mean", seed, 0.9, {"inference_aac_model": "ave.pth"}, model=f"mean{seed}")
        runs.add(f"seed{seed}", "plug", seed, 0.5, {"inference.rerank_conf.clap": 0.1})
        runs.add(f"plain_{seed}", "hybrid", seed, 0.5, NO_INFONCE)
    runs.add("all", "hybrid", 0, 0.9, NO_INFONCE | {"ensemble_tags": ["seed9", "seed10", "seed11"]})

    assert [name for name, row in rows(runs.folder).items() if row["is_baseline"]] == ["seed{9,10,11}/hybrid"]
    found = rows(runs.folder, "--baseline", "seed*/beam")
    assert {name: (row["seeds"], row["paired_by_seed"], row["settings"]) for name, row in found.items()} == {
        "all/hybrid": (1, False, {"ensemble_tags": ["seed9", "seed10", "seed11"]}),
        "plain_{9,10,11}/hybrid": (3, False, {"infonce_weight": 0}),
        "seed{9,10,11}/beam": (3, False, {"method": "beam"}),
        "seed{9,10,11}/hybrid": (3, True, {}),
        "seed{9,10,11}/mean": (3, True, {"inference_aac_model": "ave.pth"}),
        "seed{9,10,11}/plug": (3, True, {"rerank_conf.clap": 0.1}),
    }
    values, score = [stored(folder)["cider_d"] for folder in hybrid], found["seed{9,10,11}/hybrid"]["scores"]["cider_d"]
    assert (score["mean"], score["spread"]) == pytest.approx((np.mean(values), np.std(values, ddof=1)))
    assert score["difference"]["low"] > 0

    lines = cli("compare", runs.folder, "--name", "seed*/beam", "Beam", "--name", hybrid[0], "Hybrid").out.splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    assert cells[0] == ["System", "Settings", "Seeds", "CIDEr-D", "Difference"]
    assert [cells[2][i] for i in (0, 1, 4)] == ["Beam", "method beam", "baseline"]
    assert cells[3][:4] == ["Hybrid", "", "3", f"{100 * score['mean']:.1f} ± {100 * score['spread']:.1f}"]


def test_seeds_are_paired_by_their_model_not_by_their_place(runs, rows):
    beams = [runs.add(f"s{seed}", "beam", seed, seed / 4, BEAM) for seed in (1, 2, 3)]
    samples = [runs.add(f"s{seed}", "sample", seed, seed / 4) for seed in (1, 2, 3)]
    assert (
        rows(*beams, *samples)["s{1,2,3}/sample"]["scores"] == rows(*beams, *samples[::-1])["s{3,2,1}/sample"]["scores"]
    )
    assert not rows(*beams, *samples[:2])["s{1,2}/sample"]["paired_by_seed"]


def test_decodings_of_one_model_are_not_counted_as_trainings(runs, rows):
    for seed in 1, 2:
        for draw in 0, 1:
            runs.add(f"s{seed}", f"draw{draw}", seed, settings={"inference.seed": draw})
    assert [row["seeds"] for row in rows(runs.folder).values()] == [2]


def test_the_same_seed_in_another_work_folder_is_another_system(runs, rows):
    other = replace(runs, folder=runs.folder.with_name("shuffled"))
    runs.add("s1", seed=1), runs.add("s2", seed=2), other.add("s1", seed=1, right=0)
    assert list(rows(runs.folder, other.folder, runs.folder / "exp/s1")) == [
        "my work/s{1,2}/decode",
        "shuffled/s1/decode",
    ]


def test_two_single_runs_differ_as_score_says(runs, rows, cli):
    old, new = runs.add("old", right=0.3), runs.add("new", right=0.6, settings=NO_INFONCE)
    metrics = "--metrics", "bleu_4", "cider_d", "vocab"
    tables = "--candidates", new / "captions.csv", "--baseline", old / "captions.csv"
    expected = json.loads(cli("score", *tables, "--references", runs.folder / "data/test", *metrics, "--json").out)
    scores = rows(old, new, *metrics)["new/decode"]["scores"]
    for name, change in expected["comparison"].items():
        del change["baseline"]
        assert scores[name]["difference"] == pytest.approx(change)


def test_means_over_clips_need_only_the_scores_and_no_heavy_library(runs):
    for seed in 1, 2:
        (runs.add(f"s{seed}", seed=seed) / "captions.csv").unlink()
    runs.add("beam", settings=BEAM)
    shutil.rmtree(runs.folder / "data")
    code = "import sys; from espnet2_aac.bin.main import main; main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "compare", runs.folder], check=True, capture_output=True)


def test_each_set_has_its_table(runs, cli):
    runs.add("a", on="valid"), runs.add("a"), runs.add("b", settings=BEAM)
    tables = json.loads(cli("compare", runs.folder / "exp", "--baseline", "b/*", "--json").out)["tables"]
    assert {table["set"]: [row["is_baseline"] for row in table["rows"]] for table in tables} == {
        "test": [False, True],
        "valid": [True],
    }
    assert "stands in" in tables[1]["notes"][0]
    assert "test" not in cli("compare", runs.folder, "--set", "valid").out


@pytest.mark.parametrize(
    ("change", "message"), [({"clips": 39}, "different clips"), ({"suffix": " again"}, "different references")]
)
def test_runs_on_other_clips_or_references_are_not_paired(runs, cli, change, message):
    runs.add("a"), replace(runs, **change).add("b")  # in the same work folder, whose data has changed
    assert message in cli("compare", runs.folder, succeeds=False).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "tset"], "closest: 'test'"),
        (["--metrics", "spice"], "SPICE was not computed for 'a/decode', 'b/decode'"),
        (["--metrics", "bleu_4"], "changed since scoring"),
        (["--baseline", "c/*"], "matches no row. There are: 'a/decode', 'b/decode'"),
        (["--baseline", "*"], "matches 2 rows"),
        (["--name", "a/*", "b/decode"], "two rows one name"),
        (["--plot", "plot.txt"], "must end in .png"),
    ],
)
def test_bad_options_are_explained(runs, cli, words, message):
    captions = runs.add("a") / "captions.csv"
    shutil.copy(runs.add("b", settings=BEAM) / "captions.csv", captions)
    assert message in cli("compare", runs.folder, *words, succeeds=False).err


def test_a_folder_without_scores_is_named(cli, tmp_path):
    assert f"{tmp_path}: holds no exp/" in cli("compare", tmp_path, succeeds=False).err


def test_users_text_stays_text_in_every_format(runs, cli, tmp_path):
    runs.add("=1+1", settings={"inference.embedder": "\\input{x}|<b>\n100%"}), runs.add("[a]_$^$")
    files = {kind: tmp_path / f"out.{kind}" for kind in ("csv", "latex", "svg")}
    options = "--csv", files["csv"], "--latex", files["latex"], "--plot", files["svg"], "--baseline", "[a]_$^$/decode"
    markdown = cli("compare", runs.folder, *options).out
    assert r"embedder \\input{x}\|\<b\> 100%" in markdown and r"\[a\]\_\$^\$/decode" in markdown
    latex = files["latex"].read_text()
    assert r"embedder \textbackslash{}input\{x\}\textbar{}\textless{}b\textgreater{} 100\% &" in latex
    assert "\n" r"{[}a{]}\_\$\textasciicircum{}\$/decode &" in latex
    first, second = csv.DictReader(files["csv"].read_text().splitlines())
    assert first["system"] == "'=1+1/decode" and second["difference"] == ""
    assert float(first["difference"]) == pytest.approx(float(first["mean"]) - float(second["mean"]))
    assert "[a]_$^$/decode" in files["svg"].read_text()


def test_what_stage_12_stores_can_be_compared_and_reported(finished, cli, tmp_path):
    (table, *_) = json.loads(cli("compare", finished.root, "--metrics", "bleu_1", "--json").out)["tables"]
    (row,) = table["rows"]
    assert row["scores"]["bleu_1"]["mean"] == stored(finished.decoded)["bleu_1"]
    cli("report", finished.decoded, "-o", tmp_path / "r.html")


class TestTheFirstReleasesScores:
    @pytest.fixture
    def work(self, tmp_path, monkeypatch):
        """Its sample, with a second experiment that differs in its seed."""
        work = shutil.copytree(ROOT / "test/samples/v1", tmp_path / "v1", symlinks=True)
        monkeypatch.chdir(work)
        shutil.copytree("exp/tiny", "exp/other", symlinks=True)
        for path in (work / "exp/other").rglob("*.json"):
            path.write_text(path.read_text().replace('"seed": 0', '"seed": 1').replace("f7aa4e08d404d212", "other"))
        return work

    @staticmethod
    def edit(path, old, new):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def test_are_grouped_by_seed(self, work, rows):
        (row,) = rows(work).values()
        assert row["name"] == "{other,tiny}/beam" and row["scores"]["cider_d"]["mean"] == pytest.approx(0.8885254512)

    def test_differ_in_no_setting_from_a_later_releases_scores_of_the_same_run(self):
        folders = [ROOT / "test/samples" / release / "exp/tiny/decode/beam/test" for release in ("v1", "v2")]
        first, later = (run.settings for run in read_runs(folders))
        assert differing([first, later], later) == ({}, [{}, {}])

    def test_show_a_setting_that_was_trained_with(self, work, rows):
        for name in "experiment.json", "finetune/settings.json", "pretrain/settings.json":
            self.edit(work / "exp/other" / name, 'lr": 0.02', 'lr": 0.5')
        assert rows(work, "--baseline", "tiny/*")["other/beam"]["settings"] == {"lr": 0.5}

    @pytest.mark.parametrize(
        ("name", "old", "new"),
        [
            ("experiment.json", '"lr": 0.02', '"lr": 0.5'),  # a later call that stopped before training
            ("experiment.json", '"inference_tag": "beam"', '"inference_tag": "later"'),
            ("experiment.json", '"method": "beam"', '"method": "sample"'),
            ("finetune/summary.json", '"other"', '"retrained"'),
        ],
    )
    def test_claim_nothing_from_a_later_call(self, work, rows, name, old, new):
        self.edit(work / "exp/other" / name, old, new)
        found = {name: (row["settings_complete"], row["settings"]) for name, row in rows(work).items()}
        assert found == {"other/beam": (False, {}), "tiny/beam": (True, {})}

    def test_are_not_paired_once_the_references_have_changed(self, work, cli):
        self.edit(work / "data/test/captions", " a ", " some ")
        assert "changed since scoring" in cli("compare", work, succeeds=False).err
