"""A metric that fails is named with its reason, and costs no other score."""

import json

import pytest
import torch

from espnet2_aac import AacError, score_captions


@pytest.fixture(autouse=True)
def no_java(monkeypatch):
    monkeypatch.setenv("AAC_JAVA", "no-such-java")


@pytest.fixture
def tables(tmp_path):
    (tmp_path / "c.csv").write_text("file_name,caption_predicted\n1.wav,a dog barks\n")
    (tmp_path / "r.csv").write_text("file_name,caption\n1.wav,a dog barks\n")
    return "--candidates", tmp_path / "c.csv", "--references", tmp_path / "r.csv"


def test_score_prints_the_other_scores_and_fails_if_the_metric_was_named(cli, tables):
    outcome = cli("score", *tables, "--metrics", "cider_d", "rouge_l", "meteor", "--json", succeeds=False)
    record = json.loads(outcome.out)
    assert record["rouge_l"] == 1 and record["cider_d"] is None and "2 clips" in record["not_computed"]["cider_d"]
    assert outcome.status == 1 and "CIDEr-D cannot be computed" in outcome.err and "METEOR cannot" in outcome.err


def test_score_succeeds_on_one_clip_if_no_metric_was_named(cli, tables):
    table = cli("score", *tables, "--baseline", tables[1]).out
    assert "Not computed: CIDEr-D" in table and "ROUGE-L" in table and "intervals say nothing" in table


def run_out_of_memory(*_):
    raise MemoryError


def give_nan(*_):
    return {}, {"rouge_l": torch.tensor([0.5, float("nan")])}


@pytest.mark.parametrize(("broken", "reason"), [(run_out_of_memory, "MemoryError"), (give_nan, "not a finite number")])
def test_any_exception_or_nan_costs_only_its_own_score(monkeypatch, broken, reason):
    monkeypatch.setattr("aac_metrics.functional.rouge_l", broken)
    texts = ["a dog barks", "rain falls"], [["a dog barks"], ["rain falls"]]
    record = score_captions(*texts)
    assert record["rouge_l"] is None and reason in record["not_computed"]["rouge_l"] and record["cider_d"] > 0
    with pytest.raises(AacError, match=f"ROUGE-L cannot be computed.*{reason}"):
        score_captions(*texts, ["rouge_l", "cider_d"])


def test_a_tokenizer_that_fails_is_replaced_by_spaces_and_named(tmp_path, monkeypatch):
    from espnet2_aac.metrics import java

    (jar := tmp_path / java.TOKENIZER_JAR).parent.mkdir(parents=True)
    jar.touch()
    (broken := tmp_path / "java").write_text("""#!/bin/sh\n[ "$1" = -version ] && echo 'version "11.0.1"' >&2\n""")
    broken.chmod(0o755)
    monkeypatch.setenv("AAC_JAVA", str(broken))
    monkeypatch.setenv("AAC_METRICS_HOME", str(tmp_path))
    record = score_captions(["a dog barks"], [["a dog barks"]], ["rouge_l"])
    assert record["rouge_l"] == 1 and record["tokenizer"].startswith("spaces") and "Java failed" in record["tokenizer"]
