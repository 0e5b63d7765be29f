"""Each setting of ESPnet's trainer acts or is refused, and the stored model is the one that was validated."""

import subprocess
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import yaml

from espnet2_aac.bin import aac_train
from espnet2_aac.config.model import Architecture, LoraConf
from espnet2_aac.errors import AacError
from espnet2_aac.model_io.load import load_model
from espnet2_aac.tasks.aac import AACTask, Arguments
from espnet2_aac.train.folder import read_summary
from espnet2_aac.train.objective import ESPnetAACModel
from espnet2_aac.train.starting_weights import _weight_settings, load_start
from test.pretrained.test_hub import hub, models  # noqa: F401
from test.support.work import snapshot
from test.train.test_training import ONE_DEVICE, equal, weights

LORA = "--decoder language_model --tokenizer {0} --decoder_conf pretrained={0} projector_size=8"


@pytest.mark.parametrize(
    "args",
    [
        "--freeze_param model.postencoder --own_start_token mixups --grad_noise true",
        "--feats_type raw --freeze_encoder false",
        f"{LORA} bf16=true",
        f"{LORA} train=all",
    ],
)
def test_the_loaded_model_has_the_validation_loss_that_the_trainer_logged(pretrain, language_model, args):
    run = pretrain(args.format(language_model))
    loaded = load_model(run.folder, allow_import=True)
    encoder = loaded.encoder if run.config.feats_type == "raw" else None
    model = ESPnetAACModel(loaded.model, encoder, loaded.card.encoder.bands, run.config).eval()
    loader = AACTask.build_iter_factory(Arguments(run=run, ngpu=0, **run.config.to_conf()), ONE_DEVICE, "valid")
    with torch.no_grad():
        losses, _, tokens = zip(*(model(**batch) for _, batch in loader.build_iter(1)), strict=True)
    loss = (torch.cat(losses) * torch.cat(tokens)).sum() / sum(tokens)
    assert loss.item() == pytest.approx(read_summary(run.folder).history[0]["valid.loss"], rel=1e-6)


def test_a_scheduler_of_epochs_steps_once_an_epoch_and_patience_ends_the_run(pretrain):
    args = "--scheduler exponentiallr --scheduler_conf gamma=0.5 --max_epoch 9 --optim_conf lr=0.02"
    run = pretrain(f"{args} --patience 1 --early_stopping_criterion valid loss max")  # the loss falls
    assert [epoch["train.optim0_lr0"] for epoch in read_summary(run.folder).history] == [0.02, 0.01, 0.005]


def test_a_cycle_that_is_shorter_than_the_run_is_refused(pretrain):
    with pytest.raises(AacError, match="total_steps is 4, but the run has 6 updates"):
        pretrain("--max_epoch 3 --scheduler onecyclelr --scheduler_conf max_lr=0.02 total_steps=4")


def test_gradient_noise_is_refused_where_each_device_would_add_other_noise(finished):
    run = finished.output("finetune", finetune_args="--grad_noise true").run
    args = Namespace(run=run, distributed=True, multiprocessing_distributed=False, **run.config.to_conf())
    with pytest.raises(AacError, match="grad_noise"):
        AACTask.main_worker(args)


def printed_config(capsys, *words):
    AACTask.main(cmd=["--print_config", *map(str, words)])
    return yaml.safe_load(capsys.readouterr().out)


def test_print_config_prints_a_config_that_reads_back(capsys, tmp_path):
    conf = printed_config(capsys, "--decoder_conf", "layers=3", "--decoder_conf", "heads=4")
    assert (conf["decoder_conf"]["layers"], conf["decoder_conf"]["heads"], conf["grad_clip"]) == (3, 4, 1)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(conf))
    assert printed_config(capsys, "--config", tmp_path / "c.yaml") == conf


def test_the_command_reads_options_as_the_recipe_does(capsys):
    conf = printed_config(capsys, "--optim", "sgd", "--optim_conf", "lr=1e-3", "--scheduler", "reducelronplateau")
    assert (conf["optim_conf"], conf["scheduler_conf"]) == ({"lr": 0.001}, {})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--batch_type numel", "--batch_type numel.*no effect"),
        ("--output_dir exp", "required: --train_set, --valid_set"),
        ("--output_dir exp --train_set a --valid_set b --start_from 1epoch.pth", "which is not given"),
    ],
)
def test_options_that_are_missing_or_would_be_ignored_are_refused(words, message):
    with pytest.raises(AacError, match=message):
        AACTask.main(cmd=words.split())


def test_the_command_trains_as_the_recipe_does_and_resumes_only_with_the_same_settings(scratch, tmp_path):
    words = ["--config", str(scratch.exp / "finetune/train.yaml"), "--output_dir", str(tmp_path)]
    words += ["--workdir", str(scratch.root)]
    AACTask.main(cmd=words)
    assert equal(weights(tmp_path), weights(scratch.exp / "finetune"))
    assert not torch.backends.cudnn.allow_tf32

    before = snapshot(tmp_path)
    with pytest.raises(AacError, match="other settings: optim_conf"):
        AACTask.main(cmd=[*words, "--optim_conf", "lr=0.5"])
    with pytest.raises(AacError, match="Give --resume true"):
        AACTask.main(cmd=[*words, "--resume", "false"])
    assert snapshot(tmp_path) == before
    AACTask.main(cmd=[*words, "--max_epoch", "4"])
    assert len(read_summary(tmp_path).history) == 4


def test_the_help_lists_only_options_that_act_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", aac_train.__name__, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--decoder_conf" in done.stdout and "--accum_grad" in done.stdout and "--batch_type" not in done.stdout
    assert "pydantic" in done.stderr and " torch\n" not in done.stderr


def test_a_start_is_refused_if_the_config_adds_a_setting_that_changes_what_its_weights_mean(pretrain, language_model):
    start = pretrain(LORA.format(language_model)).folder
    rescaled = pretrain(f"{LORA.format(language_model)} lora_conf.lora_alpha=8")
    with pytest.raises(AacError, match=r"lora_conf.lora_alpha: 32 \(the config: 8\)$"):
        load_start(str(start), rescaled.workspace, rescaled.config)


def test_a_start_fits_a_config_that_spells_out_defaults_or_drops_what_the_weights_do_not_depend_on():
    def settings(**conf):
        return _weight_settings(Architecture(decoder="language_model", decoder_conf={"pretrained": "lab/lm"} | conf))

    assert settings(stack=5, lora_conf=asdict(LoraConf())) == settings(lora_conf={"lora_alpha": 32.0}) == settings()
    assert settings(gradient_checkpointing=True, lora_conf={"init_lora_weights": "eva"}) == settings()
    assert settings(train="all", lora_conf={"r": 2}) == settings(train="all")
    assert settings(lora_conf={"init_lora_weights": "pissa"}) != settings()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_experiment_with_settings_that_training_refuses_is_decoded_scored_and_packed(work, hub, language_model):  # noqa: F811
    hub.repos["lab/lm"] = Path(language_model)
    lora = f"{LORA.format('lab/lm')} lora_conf.init_lora_weights=eva"
    schedule = "--scheduler cycliclr --scheduler_conf base_lr=1e-5 max_lr=1e-2"
    options = {"tag": "old", "aac_args": f"{lora} {schedule} --max_epoch 1 --epoch_clips 8 --use_tensorboard false"}
    with (
        patch("espnet2_aac.config.model.build", lambda kind, conf, where: LoraConf()) as lenient,
        patch("espnet2_aac.model.language_model.build", lenient),
        patch("espnet2_aac.train.optimizer._check_scheduler"),
    ):
        work.run(last="finetune", **options)
    work.run(first="decode", last="pack", **options)
    packed = load_model(work.root / "exp/old/model.zip", allow_import=True)
    assert packed.card.history[0].settings["scheduler"] == "cycliclr"
    with pytest.raises(AacError, match="init_lora_weights must be one of"):
        AACTask.train(work.output("pretrain", **options).run, ngpu=0)
