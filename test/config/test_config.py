import inspect

import pytest
from pydantic import PositiveInt

from espnet2_aac.config import merge, parse_overrides
from espnet2_aac.config.training import TrainConfig, read_train_conf
from espnet2_aac.config.validation import check_arguments
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError
from espnet2_aac.model import POSTENCODERS
from espnet2_aac.reports import statement as paper
from espnet2_aac.text_models import EMBEDDERS


def load(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    return TrainConfig.from_conf(read_train_conf(tmp_path / "c.yaml"), "c.yaml")


def test_a_config_as_people_type_it(tmp_path):
    config = load(tmp_path, "\ufeff# mine\r\noptim_conf:\r\n  lr: 1e-3\r\n\r\nembedder: None\r\nencoder_conf:\r\n")
    assert config.trainer.optim_conf == {"lr": 0.001, "weight_decay": 0.001}
    assert (config.embedder, config.encoder_conf) == (None, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_epochs: 3", r"unknown key 'max_epochs' \(closest: 'max_epoch'\)"),
        ("decoder_conf: {layer: 3}", r"decoder_conf: unknown key 'layer' \(closest: 'layers'\)"),
        ("max_epoch: ten", "max_epoch must be a whole number"),
        ("max_epoch: 3\nmax_epoch: 4", "line 2.*set twice"),
        ("a: [1\nb: 2", "line 2: not valid YAML"),
        ("- 1", "expected lines"),
        ("seed:\xa01\nmax_epoch: 2", "no-break space"),
        ("batch_size: 1", "at least 2"),
        ("best_model_criterion: [[valid, accuracy, max]]", "best_model_criterion: expected"),
        ("best_model_criterion: [[valid, acc]]", "then min or max"),
        ("embedder: none\nbest_model_criterion: [[valid, loss_infonce, min]]", r"one of acc, loss, loss_ce \("),
        ("keep_nbest_models: 0", "above 0"),
        ("{use_amp: true, use_tf32: true}", "exclude each other"),
        ("freeze_encoder: false", "needs --feats_type raw"),
        ("encoder: !!python/name:os.system", "not valid YAML"),
        ("seed: 2024-13-45", "month must be in"),
        ("seed: 2024-12-24", "seed must be a whole number"),
        ("seed: 99999999999", "seed must be below"),
        ("max_epoch: true", "max_epoch must be a whole number"),
        ("loss_conf: {label_smoothing: .nan}", "loss_conf: label_smoothing must be"),
        ("loss_conf: 3", "loss_conf must be 'key: value' settings"),
        ("feats_bits: 12", "feats_bits must be one of 8, 16, 32, not 12"),
        pytest.param("a: " + "[" * 5000 + "]" * 5000, "levels deep", id="very deep"),
        pytest.param("a: " + "[" * 50 + "]" * 50, "levels deep", id="deep"),
        ("encoder_conf: &a {b: *a}", "levels deep"),
        ("k0: &k0 [1]\n" + "".join(f"k{i + 1}: &k{i + 1} [{f'*k{i},' * 9}]\n" for i in range(9)), "100,000 values"),
        ("base: c.yaml", "leads back to itself"),
        ("formerly: old.yaml", "'formerly' is no longer read.*old.yaml, give that file as --aac_config"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(AacError, match=f"c.yaml.*{message}"):
        load(tmp_path, text)


def test_the_range_that_a_component_declares_for_an_argument_is_checked():
    def component(stack: PositiveInt = 1, most: PositiveInt | None = None): ...

    assert check_arguments(component, {"stack": 2, "most": None}, "conf") == {"stack": 2, "most": None}
    for name in "stack", "most":
        with pytest.raises(AacError, match=f"conf: {name} must be above 0, not 0"):
            check_arguments(component, {name: 0}, "conf")


def test_overrides_are_laid_over_a_config_and_a_new_component_starts_afresh():
    base = {"encoder": "beats", "encoder_conf": {"layer": 10}, "optim_conf": {"lr": 1, "eps": 2}}
    changes = parse_overrides("--encoder cnn14 --encoder_conf 'a.b=x y' --optim-conf lr=1e-4 --max_epoch=3", "args")
    assert merge(base, changes) == {
        "encoder": "cnn14", "encoder_conf": {"a": {"b": "x y"}}, "optim_conf": {"lr": 1e-4, "eps": 2}, "max_epoch": 3,
    }  # fmt: skip


def test_another_component_drops_the_settings_of_a_default_one_that_was_never_named(tmp_path):
    (tmp_path / "base.yaml").write_text("encoder_conf: {layer: 3}\npostencoder_conf: {layers: 1}")
    config = load(tmp_path, "base: base.yaml\nencoder: cnn14\npostencoder: conformer")
    assert (config.encoder_conf, config.postencoder_conf) == ({}, {"layers": 1})


@pytest.mark.parametrize("registry", [ENCODERS, POSTENCODERS, EMBEDDERS], ids=lambda registry: registry.kind)
def test_departures_are_measured_from_the_components_own_defaults(registry):
    parameters = inspect.signature(registry.get_class(getattr(TrainConfig, registry.kind))).parameters
    expected = paper.COMPONENTS[f"{registry.kind}_conf"]
    assert {name: parameters[name].default for name in expected} == expected
