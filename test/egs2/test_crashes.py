"""Whatever kills a run, the same command finishes it with the same captions."""

import os
import random
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from test.support import shell

RANKED = "exp/tiny/decode/decode/synth_test/ranked.jsonl"


def kill_in_stage(command, stage, delay, **env):
    """SIGKILL to the whole group, `delay` seconds into a stage. Returns the stage that it hit."""
    options = {"env": shell.environment(**env), "stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, start_new_session=True, **options) as run:
        said = ""
        while f"Stage {stage}:" not in said:
            assert (line := run.stderr.readline()), said
            said += line
        time.sleep(delay)
        os.killpg(run.pid, signal.SIGKILL)
        said += run.stderr.read()  # ends only once every process that held it is gone
    assert "Error" not in said, said
    return int(re.findall(r"Stage (\d+):", said)[-1])


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    root = tmp_path_factory.mktemp("undisturbed")
    command = shell.quick_recipe(root, root, nj=1, stop_stage=13)
    return command, root, shell.run(command)


def test_every_stage_runs_and_a_rerun_does_nothing(undisturbed):
    command, root, first = undisturbed
    assert len(re.findall("^Stage", first.stderr, re.MULTILINE)) == 13 and "CIDEr-D" in first.stdout
    assert {"dump features", "pretrain", "finetune", "decode", "pack"} <= set(shell.steps_of(first))
    assert "Flash Attention" not in first.stderr
    again = shell.run(command)
    assert shell.steps_of(again) == [] and again.stdout == first.stdout
    assert not [
        log
        for log in root.rglob("*.log")
        if re.search(r"\r|it/s|Warning: .*\.py|\w+Warning", log.read_text(errors="replace"))
    ]


def kill_often_then_finish(command, stages, seed):
    rng = random.Random(seed)
    for stage in sorted(stages):
        kill_in_stage(command, stage, rng.uniform(0, {2: 0.2, 3: 0.8, 5: 0.6, 6: 0.2, 11: 0.8, 12: 3}.get(stage, 8)))
    shell.run(command)


@pytest.mark.slow
def test_killed_at_seeded_moments_and_with_other_jobs_the_captions_are_the_same(undisturbed, tmp_path):
    kill_often_then_finish(shell.quick_recipe(tmp_path, tmp_path, nj=2), (3, 7, 9), seed=0)
    assert (tmp_path / RANKED).read_text() == (undisturbed[1] / RANKED).read_text()


@pytest.mark.slow
def test_two_runs_at_once_are_killed_in_every_stage_and_end_with_the_same_captions(undisturbed, tmp_path):
    runs = {"tiny": (*range(1, 13), 8), "other": (2, 3, 4, 4, 5, 7, 7, 8, 9, 9, 10, 11)}
    commands = [
        shell.quick_recipe(tmp_path, tmp_path, tag=tag, nj=jobs) for tag, jobs in zip(runs, (3, 1), strict=True)
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(kill_often_then_finish, commands, runs.values(), (0, 1)))
    for tag in runs:
        assert (tmp_path / RANKED.replace("tiny", tag)).read_text() == (undisturbed[1] / RANKED).read_text()
