import subprocess
import sys

import pytest
from aac_metrics.functional import cider_d
from hypothesis import given
from hypothesis import strategies as st

from espnet2_aac.errors import AacError
from espnet2_aac.metrics.cider import CiderD


def captions(shortest):
    return st.lists(st.sampled_from(["a", "dog", "barks", "rain", "falls"]), min_size=shortest, max_size=14).map(
        " ".join
    )


@given(st.lists(st.tuples(captions(0), st.lists(captions(1), min_size=1, max_size=5)), min_size=2, max_size=6))
def test_each_score_is_that_of_aac_metrics(clips):
    candidates, references = map(list, zip(*clips, strict=True))
    cider = CiderD(references)
    ours = [cider.scores(["dog", f"{text.upper()}."], texts)[1] for text, texts in clips]
    assert ours == pytest.approx(cider_d(candidates, references)[1]["cider_d"].tolist(), abs=1e-12)


def test_a_counted_end_is_one_more_word_of_every_caption():
    references, candidates = [["a dog barks", "a dog barks and a cat"], ["rain falls"]], ["a dog barks and a", "rain"]
    cider = CiderD(references, count_end=True)
    expected = cider_d([f"{text} END" for text in candidates], [[f"{t} END" for t in texts] for texts in references])
    ours = [cider.scores([text], texts)[0] for text, texts in zip(candidates, references, strict=True)]
    assert ours == pytest.approx(expected[1]["cider_d"].tolist())


def test_one_clip_is_refused():
    with pytest.raises(AacError, match="at least 2 clips"):
        CiderD([["a dog barks"]])


def test_it_imports_no_heavy_library():
    code = "import sys, espnet2_aac.metrics.cider; assert not {'torch', 'aac_metrics'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
