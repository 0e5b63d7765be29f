"""Each setting of peft's LoRA either survives saving and loading, or is refused before training.

A model that was stored with a setting which training refuses still opens, if its weights can be rebuilt.
"""

from dataclasses import fields

import peft
import pytest
import torch

from espnet2_aac import AacError
from espnet2_aac.config.model import Architecture, LoraConf
from espnet2_aac.model import DECODERS
from espnet2_aac.model.caption_model import build_decoder
from espnet2_aac.model.contracts import first_flaw
from espnet2_aac.model_io.load import _restore, _works_on_meta
from test.model.test_pretrained import LORA, VOCABULARY, memory, write_model

ACCEPTED = [
    *({"init_lora_weights": init} for init in (False, "gaussian", "orthogonal", "nora", "olora", "pissa")),
    {"lora_alpha": 3, "lora_dropout": 0.5, "use_rslora": True, "task_type": "CAUSAL_LM", "fan_in_fan_out": True},
    {"use_dora": True, "target_modules": "all-linear", "exclude_modules": ["k_proj"]},
    {"bias": "all", "lora_bias": True, "rank_pattern": {"q_proj": 1}, "alpha_pattern": {"v_proj": 5}},
    {"target_modules": ["q_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    {"target_modules": ["embed_tokens", "lm_head"]},
    {"target_modules": [], "target_parameters": ["q_proj.weight"]},
    {"modules_to_save": ["embed_tokens", "norm"], "ensure_weight_tying": True},
    {"trainable_token_indices": [5, 7]},
    {"layer_replication": [[0, 2], [1, 2]]},
]


ONLY_IN_STORED_MODELS = [
    *({"lora_conf": {"init_lora_weights": init}} for init in ("eva", "mica", "lora_ga", "OLoRA")),
    *({"lora_conf": {"r": 2, name: {}}} for name in ("velora_config", "kasa_config", "monteclora_config")),
    {"lora_conf": {"inference_mode": True}},
    {"lora_conf": {"megatron_config": {"bf16": False}, "megatron_core": "is_not_imported"}},
    {"lora_conf": {"bias": "all"}, "bf16": True},
    {"lora_conf": {"modules_to_save": ["norm"]}, "bf16": True},
    {"lora_conf": {"r": 2}, "train": "all"},
    {"lora_conf": {"r": 2}, "train": "none"},
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return LORA | {"pretrained": write_model(tmp_path_factory.mktemp("llama"), attention_bias=True)}


def train_save_and_load(conf):
    """A decoder whose trained tensors have moved, and the one that is loaded from what it stores."""
    trained = build_decoder("language_model", conf, 16, VOCABULARY).eval()
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    on_meta = _works_on_meta(Architecture(decoder="language_model", decoder_conf=conf))
    loaded = _restore(
        lambda: build_decoder("language_model", conf, 16, VOCABULARY).eval(), trained.state_dict(), on_meta, ""
    )
    encoded, tokens = memory(), torch.arange(24).view(3, 8)
    assert torch.equal(*(decoder(encoded.memory, encoded.lengths, tokens) for decoder in (trained, loaded)))
    return loaded


def test_the_cases_cover_every_accepted_setting():
    assert {"r"}.union(*ACCEPTED) == {field.name for field in fields(LoraConf)}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("lora_conf", ACCEPTED, ids=str)
@torch.no_grad()
def test_an_accepted_setting_gives_the_same_logits_after_loading_and_in_the_stepper(base, lora_conf):
    assert first_flaw(train_save_and_load(base | {"lora_conf": {"r": 2} | lora_conf}), memory()) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("conf", ONLY_IN_STORED_MODELS, ids=str)
@torch.no_grad()
def test_a_stored_model_opens_with_a_setting_that_training_refuses(base, conf):
    with pytest.raises(AacError, match="lora_conf"):
        DECODERS.assets("language_model", base | conf, 2)
    train_save_and_load(base | conf)


@pytest.mark.parametrize(
    "lora_conf", [{"init_lora_weights": "pissa_niter_1"}, {"init_lora_weights": False, "inference_mode": True}]
)
def test_a_stored_model_whose_weights_cannot_be_rebuilt_is_refused(base, lora_conf):
    with pytest.raises(AacError, match="random weights that are not stored"):
        build_decoder("language_model", base | {"lora_conf": lora_conf}, 16, VOCABULARY)


@pytest.mark.parametrize("init", ["pissa_niter_1", "loftq", "eva", "corda", "astra", "lora_ga", "mica"])
def test_an_initialisation_that_cannot_be_repeated_is_refused(base, init):
    with pytest.raises(AacError, match=f"lora_conf: init_lora_weights must be one of .*not '{init}'"):
        DECODERS.assets("language_model", base | {"lora_conf": {"init_lora_weights": init}}, 2)


def test_every_other_setting_of_peft_is_refused_before_anything_is_downloaded():
    others = {field.name for field in fields(peft.LoraConfig)} - {field.name for field in fields(LoraConf)}
    assert {"alora_invocation_tokens", "inference_mode", "loftq_config"} < others
    for name in others:
        with pytest.raises(AacError, match=f"lora_conf: unknown key '{name}'"):
            DECODERS.assets("language_model", {"pretrained": "lab/lm", "lora_conf": {name: 1}}, 2)


@pytest.mark.parametrize(
    "lora_conf",
    [{"target_modules": ["q_proj", "v_prj"]}, {"modules_to_save": ["v_prj"]}, {"rank_pattern": {"v_prj": 2}}],
)
def test_a_misspelt_layer_is_refused_when_training_is_set_up(base, lora_conf):
    settle = DECODERS.get_class("language_model").portable_conf
    assert settle(base | {"lora_conf": {"target_modules": ["self_attn.v_proj"], "rank_pattern": {"v_.*": 2}}})
    with pytest.raises(AacError, match="has no layer 'v_prj'$"):
        settle(base | {"lora_conf": lora_conf})


@torch.no_grad()
def test_frozen_weights_are_loaded_in_bf16_and_trained_ones_in_fp32(base):
    loaded = train_save_and_load(base | {"bf16": True})
    kinds = {(parameter.requires_grad, parameter.dtype) for parameter in loaded.parameters()}
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}


@pytest.mark.parametrize("lora_conf", [{"bias": "all"}, {"modules_to_save": ["norm"]}])
def test_nothing_is_trained_in_bf16(base, lora_conf):
    with pytest.raises(AacError, match="bf16 is for frozen weights"):
        DECODERS.assets("language_model", base | {"bf16": True, "lora_conf": lora_conf}, 2)


@pytest.mark.parametrize("name", ["stack", "projector_size"])
def test_a_size_of_zero_is_refused(base, name):
    with pytest.raises(AacError, match=f"{name} must be above 0"):
        build_decoder("language_model", base | {name: 0}, 16, VOCABULARY)
