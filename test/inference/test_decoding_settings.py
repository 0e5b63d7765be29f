"""The settings that decode are those that the model was packed with, except for what a call names."""

import pytest

from test.support.tiny import noise


def test_weights_that_a_call_does_not_name_are_the_models(packed_with):
    captioner = packed_with({"rerank_conf": {"decoder": 0.9, "encoder": 0.1, "consensus": 0}})
    for found in captioner(noise(1), 16000, rerank_conf={"consensus": 2}):
        assert found.score == pytest.approx(0.9 * found.log_prob + 0.1 * found.similarity + 2 * found.consensus)


def test_members_agree_key_by_key_and_a_difference_is_stated(packed_with, warnings):
    first, second = ({"sample_conf": {"candidates": 3, "temperature": value}} for value in (0.7, 0.9))
    found = packed_with(first, second)(noise(1), 16000)
    assert sum(candidate.count for candidate in found) == 3
    assert warnings == ["The members differ in 'sample_conf.temperature', [0.7, 0.9], so the paper's value is used"]
    assert found == packed_with(second, first)(noise(1), 16000) == packed_with(first)(noise(1), 16000, temperature=0.5)
