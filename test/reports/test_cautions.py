"""Whatever shows a score also shows why it cannot be taken at face value."""

import csv
import json
import re
from dataclasses import replace

import pytest

from test.reports.runs import BEAM
from test.reports.test_report import data_of

LEAK = "3 of the 40 clips of the test set test have the same audio as clips of train, which is trained on ('c01')."


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def cautions_by_row(cli, folder):
    (table,) = json.loads(cli("compare", folder, "--json").out)["tables"]
    return {row["name"]: row["cautions"] for row in table["rows"]}


def test_compare_shows_a_caution_in_every_format(runs, cli, tmp_path):
    runs.add("clean"), replace(runs, cautions=(LEAK,)).add("leaky", settings=BEAM)
    assert cautions_by_row(cli, runs.folder) == {"clean/decode": [], "leaky/decode": [LEAK]}
    options = "--csv", tmp_path / "t.csv", "--latex", tmp_path / "t.tex", "--plot", tmp_path / "t.svg"
    markdown = cli("compare", runs.folder, *options).out
    typeset = re.sub(r"(?m)^%.*", "", (tmp_path / "t.tex").read_text())
    for text in markdown, typeset, (tmp_path / "t.svg").read_text():
        assert "leaky/decode (!)" in text and "clean/decode (!)" not in text and "3 of the 40 clips" in text
    assert [row["cautions"] for row in csv.DictReader((tmp_path / "t.csv").read_text().splitlines())] == ["", LEAK]


def test_a_caution_of_one_seed_names_its_run(runs, cli):
    runs.add("s1", seed=1), replace(runs, cautions=(LEAK,)).add("s2", seed=2)
    assert cautions_by_row(cli, runs.folder) == {"s{1,2}/decode": [f"s2/decode: {LEAK}"]}


def test_the_report_opens_with_the_cautions_of_the_system_and_of_its_baseline(runs, cli, tmp_path):
    clean, leaky = runs.add("clean"), replace(runs, cautions=(LEAK,)).add("leaky")

    def banner(*words):
        cli("report", *words, "-o", tmp_path / "r.html")
        return "".join(re.findall(r'(?s)<section class="cautions".*?</section>', (tmp_path / "r.html").read_text()))

    assert banner(clean) == "" and "<li>3 of the 40" in banner(leaky)
    assert "<li>Baseline: 3 of the 40" in banner(clean, "--baseline", leaky)


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("exp/b/decode/decode/test/captions.csv", "a thing", "a dog", "captions.csv"),
        ("exp/b/decode/decode/test/captions.csv", ".wav", "x.wav", "captions.csv"),
        ("data/test/captions", "moves", "walks", "data/test"),
    ],
)
def test_an_edit_after_scoring_is_noticed_whatever_the_metric(runs, cli, tmp_path, file, old, new, named):
    first, second = runs.add("a", metrics=["cider_d"]), runs.add("b", settings=BEAM, metrics=["cider_d"])
    edit(runs.folder / file, old, new)
    assert f"{named} has changed since scoring" in cautions_by_row(cli, runs.folder)["b/decode"][0]
    refusal = cli("report", first, "--baseline", second, "-o", tmp_path / "r.html", succeeds=False)
    assert f"{named} has changed since scoring" in refusal.err


def test_the_report_shows_the_edited_caption_that_was_scored(runs, cli, tmp_path):
    folder = replace(runs, cautions=("captions.csv was changed after stage 11.",)).add("a", right=0)
    edit(folder / "ranked.jsonl", "a thing moves through the air", "what the model wrote")
    cli("report", folder, "-o", tmp_path / "r.html")
    first = data_of(tmp_path / "r.html")["systems"][0]["results"][0]
    assert (first["caption"], first["candidates"][0][0]) == ("a thing moves through the air", "what the model wrote")


def test_older_scores_get_their_cautions_from_their_departures_and_are_not_rewritten(runs, cli):
    path = runs.add("a") / "scores.json"
    record = json.loads(path.read_text())
    del record["system"]["cautions"]
    cautions = [
        LEAK,
        "The test set test is trained on, so its scores are not honest.",
        "captions.csv was changed after stage 11.",
    ]
    others = ["Trained on dumps that were computed in bf16.", LEAK.replace("test set test", "test set other")]
    record["system"]["departures"] = others + cautions
    path.write_text(stored := json.dumps(record))
    assert cautions_by_row(cli, runs.folder) == {"a/decode": cautions} and path.read_text() == stored


@pytest.mark.parametrize("metrics", [["cider_d"], ["cider_d", "bleu_1", "vocab.cands"]])
def test_a_set_of_one_clip_is_compared_and_reported_without_its_missing_metric(runs, cli, tmp_path, metrics):
    one = replace(runs, clips=1)
    first, second = one.add("a", metrics=metrics), one.add("b", settings=BEAM, metrics=metrics)
    one.add("c", seed=2, metrics=metrics)
    table = cli("compare", runs.folder, "--plot", tmp_path / "p.svg", "--latex", tmp_path / "t.tex").out
    assert ("BLEU-1" if len(metrics) > 1 else "No metric was computed") in table and "nan" not in table
    cli("report", first, "--baseline", second, "-o", tmp_path / "r.html")
    assert "System: Not computed: CIDEr-D" in (tmp_path / "r.html").read_text()
