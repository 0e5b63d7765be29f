import numpy as np
import pytest

from espnet2_aac.metrics import CaptionSet
from espnet2_aac.metrics.overlap import Meteor
from espnet2_aac.metrics.score import evaluate
from espnet2_aac.metrics.statistics import difference, mean_score
from espnet2_aac.reports.tables import score_table


def assert_no_evidence(change):
    assert change.p_value == 1 and change.low <= 0 <= change.high


def test_two_bleu_scores_of_zero_do_not_differ_by_their_smoothing(monkeypatch):
    monkeypatch.setenv("AAC_JAVA", "no-such-java")
    names, references = list(map(str, range(30))), [["a dog barks in the yard"]] * 30
    near, far = (
        evaluate(names, [caption] * 30, references, ["bleu_4"]).metrics["bleu_4"]
        for caption in ("a dog barks at the yard", "rain falls on a roof now")
    )
    assert 1e-6 < near.value - far.value < 1e-3
    assert_no_evidence(difference(near, far, 30))


def test_pooled_meteor_does_not_differ_where_no_clip_does():
    per_clip = np.random.default_rng(0).random(30).tolist()
    captions = CaptionSet(["clip"] * 30, ["a dog"] * 30, [["a dog barks"]] * 30, use_java=False)
    assert_no_evidence(difference(*(Meteor().restore(captions, value, per_clip) for value in (0.501, 0.5)), 30))


def test_scores_do_not_differ_by_the_rounding_of_float32():
    scores = np.random.default_rng(0).random(30, dtype=np.float32)
    assert_no_evidence(difference(mean_score(np.nextafter(scores, 1)), mean_score(scores), 30))


@pytest.mark.parametrize(("clips", "least"), [(1, 1), (2, 0.5), (5, 1 / 16)])
def test_few_clips_prove_no_more_than_as_many_coins(clips, least):
    assert difference(mean_score([0.6] * clips), mean_score([0.5] * clips), clips).p_value == least


def test_no_p_value_is_printed_as_zero():
    change = {"baseline": 0.1, "value": 0.4, "low": 0.3, "high": 0.5, "p_value": 1 / 2001}
    record = {"spice": 0.5, "confidence_intervals": {"spice": (0.4, 0.6)}, "comparison": {"spice": change}}
    assert "| < 0.001 |" in score_table({**record, "per_clip": {}, "tokenizer": "spaces", "not_computed": {}})
