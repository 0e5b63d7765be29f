"""The names that an experiment and a decoding get by default. No two may share a folder."""

import shutil
from dataclasses import replace

import pytest

from espnet2_aac.config.model import RELEASED_MODEL
from espnet2_aac.errors import AacError
from espnet2_aac.recipe.configure import configure
from espnet2_aac.recipe.experiment import PLAN_FILE
from test.support import tiny


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    """Configure in a recipe's folder that has several configs and models of one name."""
    configs = "conf/train conf/finetune conf/decode conf/decode_beam conf/decode_reward conf/b/decode a/decode b/decode"
    for name in *(f"{name}.yaml" for name in configs.split()), "conf/decode.yml", "a/model.zip", "b/model.zip":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for name in "exp/a", "other/a", "exp/lr0.1", "exp/lr0.2":
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    sets = {"train_set": "a", "valid_set": "b", "test_sets": "c"}
    return lambda **options: configure(tiny.shell_defaults() | sets | options)


def test_different_models_and_configs_never_share_a_decodings_folder(experiment):
    models = "a/model.zip b/model.zip lab/model other/model exp/a other/a a.pth exp/lr0.1 exp/lr0.2 beam".split()  # noqa: SIM905
    models += [RELEASED_MODEL, RELEASED_MODEL.replace("slseanwu", "lab")]
    configs = "conf/decode", "conf/b/decode", "a/decode", "b/decode", "conf/decode_beam", "conf/decode_reward"
    runs = [{"inference_aac_model": model} for model in models]
    runs += [{"inference_config": f"{config}.yaml"} for config in configs]
    runs += [{"inference_config": "conf/decode.yml"}, {"reward_config": "conf/finetune.yaml"}]
    tags = [experiment(**run).inference_tag for run in runs]
    assert len(set(tags)) == len(runs), tags


def test_ensembles_of_different_members_never_share_a_folder(experiment):
    tags = [experiment(ensemble_tags=members).tag for members in ("a_b c", "a b_c", "a b c", "c a_b")]
    assert len(set(tags)) == 3 and tags[0] == tags[3] and tags[2] == "ensemble_a_b_c"


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "decode"),
        ({"inference_config": "conf/decode_beam.yaml"}, "decode_beam"),
        ({"inference_aac_model": "valid.acc.ave.pth"}, "decode_valid.acc.ave"),
        ({"inference_aac_model": RELEASED_MODEL}, "decode_beats-conformer-bart-audio-captioner"),
        ({"reward_config": "conf/finetune.yaml"}, "decode_reward"),
    ],
)
def test_a_name_that_is_unambiguous_has_no_hash(experiment, options, name):
    assert experiment(**options).inference_tag == name


def test_a_name_depends_neither_on_a_paths_spelling_nor_on_where_the_work_folder_is(experiment, tmp_path):
    name = experiment(inference_aac_model="exp/a").inference_tag
    (tmp_path / "link").symlink_to(tmp_path)
    spelt = {"inference_aac_model": f"{tmp_path}/link/exp/a/", "inference_config": f"{tmp_path}/link/conf/decode.yaml"}
    assert experiment(**spelt).inference_tag == name
    shutil.move("exp", tmp_path / "moved/exp")
    assert experiment(inference_aac_model="moved/exp/a", workdir="moved").inference_tag == name


def test_results_that_are_stored_under_a_name_without_a_hash_keep_it(experiment):
    stored = experiment(inference_aac_model="a/model.zip", inference_tag="decode_model")
    stored.save(stored.decode_dir(PLAN_FILE))
    assert experiment(inference_aac_model="a/model.zip") == stored
    assert experiment(inference_aac_model="b/model.zip").inference_tag != "decode_model"

    stored = replace(experiment(ensemble_tags="a_b c"), tag="ensemble_a_b_c")
    stored.save(stored.folder / PLAN_FILE)
    assert experiment(ensemble_tags="a_b c") == stored
    assert stored.tag not in (experiment(ensemble_tags="a b_c").tag, experiment(ensemble_tags="a b c").tag)


def test_a_training_config_of_the_same_name_is_refused_and_replaces_nothing(work, tmp_path):
    (config := tmp_path / "tiny.yaml").write_text(f"base: {work.options['aac_config']}\nseed: 1")
    with pytest.raises(AacError, match="new --tag"):
        work.run(tag="", aac_config=str(config))
    assert work.run() == []
