import pytest
import torch
import transformers

from espnet2_aac.encoders.base import build_encoder, pad, portable_conf
from espnet2_aac.model_io.load import restore_encoder
from espnet2_aac.model_io.pack import describe_encoder
from test.support.tiny import noise


@pytest.mark.parametrize("kind", ["wav2vec2", "hubert", "wavlm", "wav2vec2-conformer", "data2vec-audio"])
def test_in_training_every_block_gets_a_gradient_and_the_stored_config_is_the_published_one(tmp_path, kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(kind, **sizes, conv_dim=[8] * 7, layerdrop=1.0)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    loaded = build_encoder("transformers", {"model": str(tmp_path)})
    stored = portable_conf(loaded, {})
    assert stored["described"]["config"]["layerdrop"] == 1.0

    for encoder in loaded, restore_encoder(describe_encoder("transformers", {}, loaded), loaded.state_dict(), kind):
        encoder.train()(*pad([torch.from_numpy(noise(0.2))]))[0].sum().backward()
        assert all(p.grad is not None for p in encoder.network.encoder.layers.parameters())
        assert all(p.requires_grad == (p.grad is not None) for p in encoder.parameters())
