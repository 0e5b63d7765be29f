import pytest

from espnet2_aac.metrics.phrases import dangles
from espnet2_aac.metrics.score import evaluate


@pytest.mark.parametrize("end", ["and a", "in the", "and", "while it is", "with", "on", "in"])
def test_a_caption_that_breaks_off_dangles(end):
    assert dangles(f"Rain falls {end}.")


@pytest.mark.parametrize("caption", ["a car passes by", "a tap is turned on", "it rains for a while", "a sofa", ""])
def test_a_whole_sentence_does_not(caption):
    assert not dangles(caption)


def test_both_figures_are_shares_of_the_captions():
    captions = ["in the rain in the rain in the rain", "birds sing in the", "birds sing in trees", "wind"]
    metrics = evaluate(list("abcd"), captions, [["a sound"]] * 4, ["dangling", "top_trigram"]).metrics
    assert (metrics["dangling"].value, metrics["dangling"].per_clip) == (0.25, [0, 1, 0, 0])
    assert (metrics["top_trigram"].value, metrics["top_trigram"].per_clip) == (0.5, [0, 1, 1, 0])
