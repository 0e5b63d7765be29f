from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency
from transformers import generation

from espnet2_aac.config.inference import BeamConf, SampleConf
from espnet2_aac.decode.beam import beam_search
from espnet2_aac.decode.hypothesis import TokenSequence
from espnet2_aac.decode.sampling import ban_tokens, nucleus, sample
from espnet2_aac.decode.search import merge_duplicates
from espnet2_aac.encoders.base import pad
from test.support import stock, tiny


@torch.no_grad()
def setting(seed, device="cpu"):
    """A model, three clips encoded together, and each alone."""
    model = tiny.caption_model(seed).to(device)
    features = [torch.randn(tokens, 8).to(device) for tokens in (50, 13, 31)]
    return model, model.encode(*pad(features)), [model.encode(*pad([clip])) for clip in features]


@given(
    seed=st.integers(0, 10**6),
    prefix=st.lists(st.integers(3, 6), max_size=10),
    conf=st.builds(
        SampleConf,
        temperature=st.floats(0.3, 2),
        top_k=st.integers(1, 30),
        top_p=st.floats(0.05, 1),
        min_length=st.integers(0, 8),
        max_length=st.just(12),
        no_repeat_ngram=st.integers(1, 4),
    ),
)
def test_the_filters_equal_those_of_transformers(seed, prefix, conf):
    logits, prefixes = (
        2 * torch.randn(1, 20, generator=torch.Generator().manual_seed(seed)),
        torch.tensor([[2, *prefix]]),
    )
    processors = [
        generation.NoRepeatNGramLogitsProcessor(conf.no_repeat_ngram),
        generation.MinLengthLogitsProcessor(conf.min_length, 2),
        generation.ForcedEOSTokenLogitsProcessor(conf.max_length, 2),
        generation.TemperatureLogitsWarper(conf.temperature),
        generation.TopKLogitsWarper(conf.top_k),
        generation.TopPLogitsWarper(conf.top_p),
    ]
    expected = generation.LogitsProcessorList(processors)(prefixes, logits.clone()).softmax(1)
    ban_tokens(log_probs := logits.log_softmax(1), prefixes, 2, conf)
    torch.testing.assert_close(torch.zeros(1, 20).scatter(1, *nucleus(log_probs, conf)), expected, atol=1e-5, rtol=0)


def test_the_defaults_are_the_published_ones():
    assert SampleConf() == SampleConf(
        50, temperature=0.5, top_k=50, top_p=0.95, min_length=5, max_length=30, no_repeat_ngram=3
    )
    assert BeamConf() == BeamConf(4, length_penalty=1, min_length=5, max_length=100, no_repeat_ngram=3)


@pytest.mark.parametrize("conf", [BeamConf(), BeamConf(3, 0.6, 2, 9, 2), BeamConf(2, 2.0, 7, 12, 0)])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3, 4))])
def test_beam_search_equals_generate(seed, conf, device):
    model, together, alone = setting(seed, device)
    bart = stock.stock_bart(model)
    for (best, *_), encoded in zip(beam_search(model.decoder.start(together), conf), alone, strict=True):
        assert [2, *best.tokens] == stock.stock_beam(bart, encoded.memory, conf)
        expected = stock.stock_log_probs(bart, encoded.memory, torch.tensor([[2, *best.tokens]], device=device))
        assert best.log_prob == pytest.approx(expected.item(), abs=1e-4)


def test_samples_keep_their_true_log_probabilities_and_do_not_depend_on_the_batch(device):
    model, together, alone = setting(1, device)
    bart, conf = stock.stock_bart(model), SampleConf(temperature=1.5, max_length=14)
    for seed, (sequences, encoded) in enumerate(
        zip(sample(model.decoder.start(together), conf, range(3)), alone, strict=True)
    ):
        assert sum(sequence.count for sequence in sequences) == 50
        assert len({len(sequence.tokens) for sequence in sequences}) > 2
        assert all(5 <= len(sequence.tokens) <= 13 and sequence.tokens[-1] == 2 for sequence in sequences)
        padded = torch.tensor([[2, *s.tokens, *[1] * (13 - len(s.tokens))] for s in sequences], device=device)
        expected = stock.stock_log_probs(bart, encoded.memory, padded).tolist()
        assert [sequence.log_prob for sequence in sequences] == pytest.approx(expected, abs=1e-4)
        by_itself, with_other_seed = (sample(model.decoder.start(encoded), conf, [s])[0] for s in (seed, 99))
        assert {s.tokens: s.count for s in by_itself} == {s.tokens: s.count for s in sequences}
        assert {s.tokens for s in with_other_seed} != {s.tokens for s in sequences}


def test_whole_sequences_are_as_frequent_as_those_of_generate():
    model, _, (encoded, *_) = setting(2)
    conf = SampleConf(3000, temperature=1.0, top_k=4, min_length=2, max_length=5, no_repeat_ngram=2)
    ours = Counter({sequence.tokens: sequence.count for sequence in sample(model.decoder.start(encoded), conf, [0])[0]})
    generated = stock.stock_sample(stock.stock_bart(model), encoded.memory, conf).tolist()
    theirs = Counter(tuple(token for token in row[1:] if token != 1) for row in generated)
    common = [tokens for tokens, count in (ours + theirs).items() if count >= 20]
    assert len(common) > 8
    assert chi2_contingency([[counts[tokens] for tokens in common] for counts in (ours, theirs)]).pvalue > 0.001


def test_duplicates_merge_and_keep_their_best_score():
    texts = {(1,): "A dog barks.", (2,): "rain", (3,): "a dog, barks", (4,): "..."}
    sequences = [TokenSequence(tokens, -tokens[0], count=tokens[0]) for tokens in texts]
    assert [(h.text, h.log_prob, h.count) for h in merge_duplicates(sequences, texts.get)] == [
        ("a dog barks", -1, 4),
        ("rain", -2, 2),
    ]
