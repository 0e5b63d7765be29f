import pytest

from espnet2_aac import AacError, Captioner
from test.support.tiny import ROOT, noise


@pytest.fixture(scope="module", params=["sample", "beam"])
def captioner(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(sample := ROOT / "test/samples/v1")  # for its embedder
        model = sample / "exp/tiny/model.zip"
        captioner = Captioner.from_pretrained(model, method=request.param, fluency=False, allow_import=True)
    # So untrained a model samples <s>, <pad> and <unk>, which count in a candidate's score but are not in its text.
    captioner._pipeline.members[0].model.decoder.output_bias.data[[0, 1, 3]] = -100
    return captioner


def test_given_captions_get_the_scores_that_they_got_as_candidates_in_the_given_order(captioner):
    found = captioner(noise(1), 16000)[::-1]
    rated = captioner.score(noise(1), [f"{candidate.text.upper()}!" for candidate in found], 16000)
    assert [(c.text, c.log_prob, c.score) for c in rated] == [
        (c.text, pytest.approx(c.log_prob, abs=1e-4), pytest.approx(c.score, abs=1e-4)) for c in found
    ]


@pytest.mark.parametrize(
    ("seconds", "captions", "message"),
    [(1, "rain", "a list"), (1, ["?"], "no word"), (1, ["a " * 400], "the decoder takes")],
)
def test_what_cannot_be_scored_is_refused(captioner, seconds, captions, message):
    with pytest.raises(AacError, match=message):
        captioner.score(noise(seconds), captions, 16000)
