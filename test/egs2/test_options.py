"""The options of run.sh, its --config files and the shipped configs, read in this process."""

import re
from dataclasses import fields

import pytest
import torch

from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError
from espnet2_aac.model import DECODERS
from espnet2_aac.model.caption_model import CaptionModel
from espnet2_aac.recipe.ablation import variant_of
from espnet2_aac.recipe.configure import configure
from espnet2_aac.recipe.options import Options, read_command_line
from espnet2_aac.reports.statement import in_settings
from test.support import tiny

SHIPPED = [path for path in sorted(tiny.ROOT.glob("egs2/[a-z]*/aac1/conf/*")) if path.name != "slurm.conf"]


def test_help_explains_every_option_in_a_sentence_and_shows_its_present_value():
    text = " ".join(read_command_line(["--ngpu", "0", "--", "--test-sets=a b", "-h"], ".")["help"].split())
    assert set(re.findall(r"--(\w+) [A-Z]", text)) >= {field.name for field in fields(Options)}
    assert "on GPUs too. [0]" in text and "Decode and score these sets. [a b]" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--stop-stge", "3"], "unknown option --stop-stge (closest: 'stop_stage')"),
        (["--stage", "x"], "--stage takes a whole number, not 'x'"),
        (["--nj", "0"], "takes a number above 0"),
        (["--retrieval", "yes"], "takes true or false"),
        (["--max_bad_share", "1"], "takes a share from 0 to below 1"),
        (["--tag"], "needs a value"),
        (["--tag", "a/b"], "cannot be the name of a folder"),
        (["--test_sets", "a", "b"], "Quote a value"),
        (["--config", "none.conf"], "none.conf"),
        (["--aac_config", "none.yaml"], "none.yaml"),
        (["--aac_args", "--max_epochs 3"], "unknown key 'max_epochs' (closest: 'max_epoch')"),
        (["--finetune_args", "--decoder_conf layers=1"], "describes the model"),
        (["--reward_args", "--max_epoch 1"], "--reward_config, which is not given"),
        (["--mixup_source", "chatgpt"], "must be one of published, llm, rule, none"),
        (["--mixup_source", "llm"], "'model' is required"),
        (["--mixup_args", "--model m"], "needs --mixup_source llm"),
        (["--metrics", "spiderr"], "closest: 'spider'"),
        (["--pretrained_model", "m.zip", "--aac_args", "--max_epoch 1"], "use --finetune_args"),
        (
            ["--feats_type", "raw", "--aac_args", "--freeze_encoder no", "--finetune_args", "--freeze_encoder yes"],
            "cannot be frozen again",
        ),
    ],
)
def test_a_mistake_is_named(recipe_options, words, message):
    with pytest.raises((AacError, FileNotFoundError), match=re.escape(message)):
        configure(recipe_options("synth", *words))


def test_the_command_line_wins_over_a_config_which_wins_over_the_recipe(tmp_path):
    (tmp_path / "my.conf").write_text("ngpu=2\nnj=2")
    recipe = ["--ngpu", "1", "--nj", "1", "--stage", "3", "--"]
    texts = read_command_line([*recipe, "--nj=4", "--config", "my.conf"], str(tmp_path))
    assert [texts[name] for name in ("stage", "ngpu", "nj", "stop_stage")] == ["3", "2", "4", "12"]


def test_a_relative_path_is_the_users_if_it_exists_there_and_otherwise_the_recipes(tmp_path):
    (tmp_path / "a.yaml").touch()
    words = "--reward_config a.yaml -- --aac_config a.yaml --inference_config b.yaml --workdir new --tag a.yaml"
    texts = read_command_line(words.split(), str(tmp_path))
    assert (texts["aac_config"], texts["workdir"]) == (f"{tmp_path}/a.yaml", f"{tmp_path}/new")
    assert (texts["reward_config"], texts["inference_config"], texts["tag"]) == ("a.yaml", "b.yaml", "a.yaml")


@pytest.mark.parametrize(
    ("line", "name", "text"),
    [
        (b"\xef\xbb\xbfMixup_Count = 7  # few\r\n", "mixup_count", "7"),
        (b"# caf\xe9\r--tag 'a #1' # b\r", "tag", "a #1"),
        (b'\t--test-sets\t"a  b"', "test_sets", "a b"),
        (b"tag=a#1", "tag", "a#1"),
        (b"aac_config= # none", "aac_config", ""),
        (b"aac_args --optim_conf lr=1", "aac_args", "--optim_conf lr=1"),
        (b"retrieval=TRUE", "retrieval", "true"),
        (b"max_bad_share=.00001", "max_bad_share", "0.00001"),
        (b"max_bad_share=0", "max_bad_share", "0"),
    ],
)
def test_a_config_file_as_people_type_it(tmp_path, line, name, text):
    (tmp_path / "my.conf").write_bytes(line)
    assert read_command_line(["--config", "my.conf"], str(tmp_path))[name] == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\ntag: a", "line 2: expected name=value"),
        ("# mine\ntag=a".encode("utf-16"), "line 1: .*UTF-8"),
        (b"tga=a", "line 1: unknown option --tga"),
    ],
)
def test_a_mistake_in_a_config_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "my.conf").write_bytes(content)
    with pytest.raises(AacError, match=f"my.conf, {message}"):
        read_command_line(["--config", "my.conf"], str(tmp_path))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parts[-4]}/{path.name}")
def test_every_shipped_config_loads_and_builds(recipe_options, tmp_path, path):
    kinds = {"train": "aac", "finetune": "finetune", "decode": "inference", "reward": "reward"}
    option = "config" if path.suffix == ".conf" else f"{kinds[path.stem.partition('_')[0]]}_config"
    experiment = configure(recipe_options(path.parts[-4], f"--{option}", path, "--workdir", tmp_path))
    configs = [experiment.pretrain] if option in ("config", "aac_config") else []
    if option == "config" and experiment.has_mixups:
        configs.append(variant_of(experiment, "other_encoder", "beam").pretrain)
    for config in configs:
        from_data = {"size": 4} if config.encoder == "extracted" else {}
        ENCODERS.arguments(config.encoder, config.encoder_conf | from_data)
        DECODERS.arguments(config.decoder, config.decoder_conf, given=2)
        if config.decoder != "language_model":  # whose sizes only the hub knows
            with torch.device("meta"):
                CaptionModel(config.architecture())


def test_the_papers_config_does_not_depart_from_the_paper(recipe_options):
    paper = configure(recipe_options("clotho", "--config", "conf/paper.conf"))
    assert [list(in_settings(phase.config.to_conf(), phase.name)) for phase in paper.phases] == [[], []]
