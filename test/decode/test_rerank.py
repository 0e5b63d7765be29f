import numpy as np
import pytest

from espnet2_aac.config.inference import PAPER_WEIGHTS
from espnet2_aac.decode.hypothesis import Hypothesis, NBest
from espnet2_aac.decode.rerank import (
    Candidates,
    ConsensusScore,
    DecoderScore,
    EncoderScore,
    consensus_scores,
    rerank,
    with_scores,
)
from espnet2_aac.errors import AacError
from espnet2_aac.inference.rerankers import reranking_embedder
from espnet2_aac.text_models.fluency import FluencyDetector

VECTORS = {"a": [2, 0], "b": [0, 3], "c": [3, 4]}


def nbest(audio, **log_probs):
    return NBest(tuple(Hypothesis(text, value, value) for text, value in log_probs.items()), audio)


def embed(texts):
    assert len(set(texts)) == len(texts), "a text is embedded once"
    return np.array([VECTORS[text] for text in texts])


def add_scores(lists, embed):
    clips = [Candidates(one.hypotheses, one.audio_embedding, None) for one in lists]
    scores = {"decoder": list(map(DecoderScore("cpu"), clips)), "consensus": list(map(ConsensusScore("cpu"), clips))}
    if embed:
        scores["encoder"] = EncoderScore([(embed, len(lists[0].audio_embedding))]).batch(clips)
    return with_scores([one.hypotheses for one in lists], scores)


def test_the_score_is_three_tenths_decoder_and_seven_tenths_cosine():
    scored = add_scores([nbest((0, 5), a=-0.1, b=-2, c=-1), nbest((1, 0), a=-1)], embed)
    ranked, _ = rerank(scored, PAPER_WEIGHTS, None)
    assert [h.text for h in ranked] == ["c", "b", "a"]
    assert [h.score for h in ranked] == pytest.approx([-0.3 + 0.7 * 0.8, -0.6 + 0.7, -0.03])


def test_ties_go_to_the_likelier_caption():
    [ranked] = rerank(add_scores([nbest((1, 1), a=-2, b=-1)], embed), {"encoder": 1}, None)
    assert [h.text for h in ranked] == ["b", "a"]


def test_fluency_is_checked_only_until_the_best_fluent_caption():
    asked = []

    def is_fluent(texts):
        asked.extend(texts)
        return [text in "bc" for text in texts]

    lists = add_scores([nbest(None, a=-1, b=-2, c=-3), nbest(None, x=-1, y=-2)], None)
    some, none = rerank(lists, {"decoder": 1}, is_fluent)
    assert [(h.text, h.fluent) for h in some] == [("b", True), ("a", False), ("c", None)]
    assert [(h.text, h.fluent) for h in none] == [("x", False), ("y", False)]
    assert sorted(asked) == ["a", "b", "x", "y"]


def test_the_detector_loads_from_fenses_format(detector):
    assert FluencyDetector()(["a dog barks", "a dog zzz barks", "a dog barks"]) == [True, False, True]


def test_encoder_reranking_needs_a_head_of_the_embedders_size():
    with pytest.raises(AacError, match="without an embedder"):
        reranking_embedder(None, None)
    with pytest.raises(AacError, match="3 values, but the embedder's have 2"):
        add_scores([nbest((1, 2, 3), a=-1)], embed)


def test_consensus_counts_duplicates_and_never_the_sample_itself():
    # The unigram cosine of the two texts is 1/2; they share no bigram and have no longer n-gram.
    assert consensus_scores(["a b", "a c"], [3, 1]) == pytest.approx([((2 + 0.5) / 3 + 2 / 3) / 4, 0.5 / 4])
    assert consensus_scores(["w x y z"], [5]) == pytest.approx([1])
    assert consensus_scores(["w x y z"], [1]) == [0]
    lists = add_scores([NBest((Hypothesis("a b", -1, -1, 1), Hypothesis("c d", -2, -2, 9)), None)], None)
    assert rerank(lists, {"decoder": 0.1, "consensus": 0.9}, None)[0][0].text == "c d"
