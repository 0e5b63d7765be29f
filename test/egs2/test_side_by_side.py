"""Several runs in one work folder."""

import os
import signal
import subprocess

import pytest

from espnet2_aac.errors import AacError
from test.support import shell
from test.support.work import Work

# Each tag's training waits until the other's has begun, so they cannot have taken turns.
MEETING = "--augmentations test.support.toy:Meeting --augmentations_conf 'test.support.toy:Meeting.folder={}'"


def ranked(root, tag):
    return (root / f"exp/{tag}/decode/decode/synth_test/ranked.jsonl").read_text()


def start(command, **options):
    pipes = {"stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True}
    return subprocess.Popen(command, env=shell.environment(), start_new_session=True, **pipes, **options)


@pytest.mark.slow
def test_two_tags_started_together_share_each_dump_train_at_once_and_get_their_own_captions(tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    tags = {"a": {"mixup_count": "12"}, "b": {"mixup_count": "20"}}
    common = {"nj": 1, "stop_stage": 11, "aac_args": MEETING.format(meeting)}
    runs = [start(shell.tiny_recipe(tmp_path, tmp_path / "both", tag=t, **common, **o)) for t, o in tags.items()]
    said = [run.communicate()[1] for run in runs]
    assert [run.returncode for run in runs] == [0, 0], said
    for step in "format audio", "dump features", "embed captions":
        assert "".join(said).count(f"  {step}\n") == 1, step
    dumped = sum(path.read_text().count("\n") for path in tmp_path.glob("both/dump/feats/*/*/shards/*.jsonl"))
    assert dumped == 18 + 6 + 6 + 20

    for tag, options in tags.items():
        alone = Work.create(tmp_path / tag, tmp_path)
        alone.run(last="rerank", tag=tag, **options)
        assert ranked(tmp_path / "both", tag) == ranked(alone.root, tag)
    assert ranked(tmp_path / "both", "a") != ranked(tmp_path / "both", "b")


@pytest.mark.slow
def test_one_tag_decodes_while_another_trains_and_sigterm_ends_a_runs_jobs(work, tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    options = work.options | {"workdir": work.root, "nj": 1, "num_threads": 1}
    options = {key: value for key, value in options.items() if value}
    waiting = shell.recipe("synth", **options | {"tag": "waits", "stage": 8, "aac_args": MEETING.format(meeting)})
    with start(waiting) as training:
        shell.wait_until(lambda: any(meeting.iterdir()) or training.poll() is not None)
        decoding = shell.recipe("synth", **options | {"stage": 10, "stop_stage": 10, "inference_args": "--seed 1"})
        assert shell.steps_of(shell.run(decoding)) == ["decode"] and training.poll() is None
        training.send_signal(signal.SIGTERM)
        assert training.wait(60) == 143
        with pytest.raises(ProcessLookupError):
            os.kill(int(next(meeting.iterdir()).name), 0)
        assert "Traceback" not in training.stderr.read()


def test_a_sweep_over_fine_tuning_shares_one_pretraining_as_the_refusal_advises(work):
    with pytest.raises(AacError, match="Give a new --tag to train beside it, with --pretrain_tag tiny"):
        work.run(finetune_args="--optim_conf lr=0.001")
    done = work.run(last="rerank", tag="same", pretrain_tag="tiny")
    assert done == ["check_model", "finetune", "decode", "rerank"] and ranked(work.root, "same") == ranked(
        work.root, "tiny"
    )
    assert not (work.root / "exp/same/pretrain").exists()
    with pytest.raises(AacError, match=r"exp/tiny/pretrain: was trained with other settings: seed was 0"):
        work.run(tag="other", pretrain_tag="tiny", aac_args="--seed 1")
