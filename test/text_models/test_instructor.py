import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from espnet2_aac.errors import AacError
from espnet2_aac.inference.rerankers import load_embedder, reranking_embedder
from espnet2_aac.model_io.card import EmbedderCard
from espnet2_aac.text_models import EMBEDDERS

CAPTIONS = ["rain falls on a tin roof while thunder rolls far away", "a dog barks", "someone whistles a tune"]


def test_equals_sentence_transformers_with_the_prompt_left_out_of_the_mean(tmp_path, device, t5_small):
    torch.manual_seed(0)
    t5 = modules.Transformer(t5_small)
    dense = modules.Dense(512, 24, bias=False, activation_function=torch.nn.Identity())
    model = SentenceTransformer(modules=[t5, modules.Pooling(512), dense, modules.Normalize()], device="cpu")
    model.save(str(tmp_path), create_model_card=False)  # like a local copy of INSTRUCTOR, it would pool the prompt too
    with_prompt = model.encode(CAPTIONS, prompt="Represent the audio caption: ")
    model.set_pooling_include_prompt(False)
    expected = model.encode(CAPTIONS, prompt="Represent the audio caption: ")

    np.testing.assert_allclose(
        EMBEDDERS.build("instructor", {"model": str(tmp_path)}, device)(CAPTIONS), expected, atol=1e-5
    )
    local_copy = load_embedder(
        reranking_embedder(EmbedderCard("instructor", {}, 24), f"instructor={tmp_path}"), device, "fp32"
    )
    np.testing.assert_allclose(local_copy(CAPTIONS), expected, atol=1e-5)
    np.testing.assert_allclose(local_copy(CAPTIONS * 30), np.tile(expected, (30, 1)), atol=1e-5)  # several batches
    assert np.abs(with_prompt - expected).max() > 1e-2


def test_a_folder_that_is_no_sentence_model_is_refused(tmp_path):
    with pytest.raises(AacError, match=r"no modules\.json"):
        EMBEDDERS.build("sentence_transformers", {"model": str(tmp_path)}, "cpu")
