import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, ClapConfig, ClapFeatureExtractor, ClapModel

from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.decode.rerank import Candidates
from espnet2_aac.inference.rerankers import load_scorer
from test.support.hub import write_tokenizer
from test.support.tiny import noise

TEXTS = ["a dog barks", "rain", "a dog"]


def write_clap(folder):
    torch.manual_seed(0)
    text = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    audio = {"depths": [1] * 4, "num_attention_heads": [1] * 4, "patch_embeds_hidden_size": 4, "hidden_size": 32}
    model = ClapModel(ClapConfig(text_config=text, audio_config=audio, projection_dim=8)).eval()
    extractor = ClapFeatureExtractor(truncation="rand_trunc", padding="repeat")
    model.save_pretrained(folder), extractor.save_pretrained(folder)
    return model, extractor, AutoTokenizer.from_pretrained(write_tokenizer(folder, ["a", "dog", "barks", "rain"]))


@pytest.mark.parametrize("windows", [1, 2])
def test_scores_are_the_librarys_over_all_windows(tmp_path, windows):
    model, extractor, tokenizer = write_clap(tmp_path)
    parts = [noise(7, 48000), np.sin(np.arange(7 * 48000, dtype=np.float32) / 9)][:windows]
    tokens = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    with torch.no_grad():
        output = model(**tokens, **extractor(parts, sampling_rate=48000, return_tensors="pt"))
    expected = torch.cosine_similarity(output.text_embeds, output.audio_embeds.mean(dim=0, keepdim=True))

    scorer = load_scorer("clap", {"model": str(tmp_path)}, "cpu")
    clip = Candidates([Hypothesis(text, 0, 0) for text in TEXTS], None, {48000: np.concatenate(parts)}.get)
    assert scorer(clip) == pytest.approx(expected.tolist(), abs=1e-4)
    assert scorer(clip) == scorer(clip) and expected.std() > 1e-3
