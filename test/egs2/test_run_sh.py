"""The shell layer, from a user's side."""

import csv
import io
import re
import subprocess
import zipfile

import pytest
import yaml

from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.reports.paper import in_settings
from test.support import shell, tiny


def test_the_clotho_recipe_runs_from_stage_1_to_14(shared, hub_models, tmp_path):
    sample, workdir = shared / "clotho_sample", tmp_path / "my JOB, 'work' (1) $HOME"
    corpora = {"CLOTHO": sample, "CLOTHO_MIXUPS": sample / "clotho_development_chatgpt_mixups.json"}
    short = {"aac_args": "--max_epoch 2", "finetune_args": "--max_epoch 2", "metrics": "bleu cider_d", "num_threads": 1}
    command = shell.recipe("clotho", config="conf/cpu.conf", workdir=workdir, **short)
    assert re.search(r"CIDEr-D +\| \d", shell.run(command, **corpora).stdout)
    shell.run([*command, "--stage", "14", "--stop-stage", "14"], **corpora)

    with (workdir / "exp/cpu/decode/decode_cpu/clotho_evaluation/captions.csv").open() as stream:
        assert sorted(row["file_name"] for row in csv.DictReader(stream)) == sorted(
            p.name for p in (sample / "evaluation").iterdir()
        )
    system = "task6/Lastname_Institute_task6_1/Lastname_Institute_task6_1"
    with zipfile.ZipFile(workdir / "exp/cpu/submission.zip") as package:
        header, *rows = csv.reader(io.StringIO(package.read(f"{system}.output.csv").decode()))
        meta = yaml.safe_load(package.read(f"{system}.meta.yaml"))
    assert header == ["file_name", "caption_predicted"] and [name for name, caption in rows if caption] == [
        "test_0001.wav",
        "test_0002.wav",
    ]
    assert meta["results"]["development_testing"]["cider_d"] is not None


def test_a_new_recipe_on_a_table_and_a_folder_is_checked_and_prepared(tmp_path):
    shell.run([tiny.TEMPLATE / "setup.sh", recipe := tmp_path / "my recipe"])
    for name in "train", "valid", "test":
        tiny.write_noise(tmp_path / "audio" / f"{name}.mp3")
        (tmp_path / f"{name}.csv").write_text(f"file_name,caption\n{name}.mp3,some noise\n")
    shell.run([recipe / "run.sh", "--config", "conf/cpu.conf", "--stage", "2", "--stop-stage", "2"], CORPUS=tmp_path)
    assert (recipe / "data/valid/captions").read_text().endswith(" some noise\n")


def test_a_machine_without_corpus_models_or_gpu_gets_one_message(tmp_path):
    command = shell.recipe("clotho", config="conf/paper.conf", workdir=tmp_path)
    empty = {"CLOTHO": tmp_path / "clotho", "HF_HOME": tmp_path / "cache", "CUDA_VISIBLE_DEVICES": ""}
    error = shell.run(command, succeeds=False, **empty).stderr
    assert error.count("Error: ") == 1
    for missing in (
        "set CLOTHO",
        "AUDIOCAPS is not set",
        "--ngpu 0",
        "BEATS",
        "instructor-xl",
        "bart-base",
        "CLOTHO_MIXUPS",
        "detector",
    ):
        assert missing in error


def test_a_work_folder_that_cannot_be_written_is_named():
    error = shell.run(shell.recipe("synth", workdir="/proc/self"), succeeds=False).stderr  # read-only even for root
    assert error.endswith("cannot be written. Give a --workdir that can\n") and error.count("\n") == 1


def test_help_lists_stages_and_options_without_python():
    text = shell.run(shell.recipe("clotho", help="")).stdout
    assert " 14  Build a DCASE submission" in text and "[clotho_development]" in text
    assert set(re.findall(r"^  --(\w+)", text, re.MULTILINE)) == tiny.shell_defaults().keys() - {"mixup_file", "beats"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--stop-stge", "3"], "unknown option --stop-stge"),
        (["--stage", "x"], "takes a whole number"),
        (["--stage", "13"], "after --stop-stage"),
        (["--tag"], "needs a value"),
        (["--test_sets", "a", "b"], "Quote a value"),
        (["--config", "none.conf"], "none.conf: no such file"),
        (["--aac_config", "none.yaml"], "none.yaml: No such file"),
        (["--aac_args", "--max_epochs 3"], "unknown key 'max_epochs' (closest: 'max_epoch')"),
        (["--finetune_args", "--decoder_conf layers=1"], "describes the model"),
        (["--mixup_source", "chatgpt"], "must be one of published, llm, rule, none"),
        (["--mixup_source", "llm"], "'model' is required"),
        (["--metrics", "spiderr"], "closest: 'spider'"),
    ],
)
def test_a_mistake_stops_the_run_before_any_stage(tmp_path, words, message):
    error = shell.run([*shell.recipe("synth", workdir=tmp_path), *words], succeeds=False).stderr
    assert message in error and "Stage" not in error


def test_the_command_line_wins_over_a_config_which_wins_over_the_recipe_and_nothing_is_run(tmp_path):
    lines = [
        "\ufeff# mine",
        "",
        "Mixup_Count = 7  # few",
        "--tag 'a $(touch ran) #1'",
        "valid_set=theirs",
        'test_sets="a b"',
    ]
    (tmp_path / "my.conf").write_text("\r".join(lines[:3]) + "\r\n" + "\n".join(lines[3:]))
    command = [
        *shell.recipe("synth", valid_set="mine", config="my.conf", workdir="here"),
        "--stage=2",
        "--stop-stage",
        "2",
    ]
    shell.run(command, cwd=tmp_path)
    plan = Experiment.load(tmp_path / "here/exp/a $(touch ran) #1/experiment.json")
    assert (plan.mixup_count, plan.valid_set, plan.test_sets, plan.train_set) == (7, "mine", ("a", "b"), "synth_train")
    assert not list(tmp_path.rglob("ran")) and not (tiny.ROOT / "egs2/synth/aac1/ran").exists()


def test_a_second_run_waits_for_the_firsts_data_and_a_dead_run_leaves_no_lock(tmp_path):
    command = shell.recipe("synth", workdir=tmp_path, stage=2, stop_stage=2)
    with subprocess.Popen(
        ["flock", "--no-fork", tmp_path / ".data.lock", "sh", "-c", "echo; exec sleep 100"], stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        with subprocess.Popen(command, env=shell.environment(), stderr=subprocess.PIPE, text=True) as second:
            assert "Another run is making data" in second.stderr.readline() + second.stderr.readline()
            assert not (tmp_path / "data").exists()
            first.kill()
            second.communicate()
    assert second.returncode == 0 and (tmp_path / "data/synth_test/wav.scp").exists()


def test_every_shipped_config_loads_and_builds(tmp_path):
    import torch

    from espnet2_aac.encoders import ENCODERS
    from espnet2_aac.model import DECODERS
    from espnet2_aac.model.caption_model import CaptionModel
    from espnet2_aac.recipe.variants import variant_of

    options = {"train": "aac_config", "finetune": "finetune_config", "decode": "inference_config"}
    options["reward"] = "reward_config"
    paths = [path for path in sorted(tiny.ROOT.glob("egs2/[a-z]*/aac1/conf/*")) if path.name != "slurm.conf"]
    assert len(paths) > 15
    for number, path in enumerate(paths):
        option = "config" if path.suffix == ".conf" else options[path.stem.partition("_")[0]]
        # Stage 13 has no model to pack, but by then the plan is written.
        shell.run(
            shell.recipe(path.parts[-4], **{option: path}, workdir=tmp_path, tag=number, stage=13, stop_stage=13),
            succeeds=False,
        )
        plan = Experiment.load(tmp_path / f"exp/{number}/experiment.json")
        plans = [plan] if option in ("config", "aac_config") else []
        plans += [variant_of(plan, "other_encoder", "beam")] if option == "config" and plan.has_mixups else []
        for config in plans:
            from_data = {"size": 4} if config.pretrain.encoder == "extracted" else {}
            ENCODERS.arguments(config.pretrain.encoder, config.pretrain.encoder_conf | from_data)
            DECODERS.arguments(config.pretrain.decoder, config.pretrain.decoder_conf, given=2)
            if config.pretrain.decoder != "language_model":  # whose sizes only the hub knows
                with torch.device("meta"):
                    CaptionModel(config.pretrain.architecture())
    paper = Experiment.load(
        tmp_path / f"exp/{paths.index(tiny.ROOT / 'egs2/clotho/aac1/conf/paper.conf')}/experiment.json"
    )
    assert [text for phase in paper.phases for text in in_settings(phase.config.to_conf(), phase.name)] == []
