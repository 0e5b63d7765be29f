"""The tokenizer and the embedder that download nothing, and the config that has replaced another."""

import numpy as np
import pytest

from espnet2_aac import Captioner
from espnet2_aac.text_models.embedders import HashedWords
from test.support import tiny

WITHOUT_HUB = {"tokenizer": "from_captions", "embedder": "hashed_words"}


def test_hashed_words_are_as_near_as_their_shared_words_and_pairs_make_them():
    texts = ["a dog barks", "a dog howls", "barks dog a", "rain falls", ""]
    vectors = HashedWords("cpu", size=20_000)(texts)
    # Three words of weight 1 and two pairs of weight 0.5 have the squared length 3.5.
    assert vectors @ vectors[0] == pytest.approx([1, 2.25 / 3.5, 3 / 3.5, 0, 0], abs=0.03)
    assert np.array_equal(HashedWords("cpu", size=20_000)(texts[1:2])[0], vectors[1])


def test_a_learned_tokenizer_knows_the_training_words_and_spells_any_other(work, tmp_path):
    work.run(last="pack", tag="own", aac_args="--tokenizer from_captions --embedder hashed_words")
    workspace = work.experiment(tag="own", aac_args="--tokenizer from_captions --embedder hashed_words").workspace
    tokenizer = workspace.tokenizer.load()
    for caption in workspace.all_captions(["synth_train"]):
        assert len(tokenizer.encode(caption)) <= len(caption.split()) + 2
    assert tokenizer.decode(tokenizer.encode("a zebra from köln")).strip() == "a zebra from köln"
    captioner = Captioner.from_pretrained(work.root / "exp/own/model.zip")
    assert captioner(tiny.noise(1), 16000)[0].similarity is not None
