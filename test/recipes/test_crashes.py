"""Whatever kills a run, the same command finishes it with the same captions."""

import os
import random
import re
import signal
import subprocess
import time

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
    command = shell.tiny_recipe(root, root, nj=1, stop_stage=13)
    return command, root, shell.run(command)


def test_every_stage_runs_and_a_rerun_does_nothing(undisturbed):
    command, root, first = undisturbed
    assert len(re.findall("^Stage", first.stderr, re.MULTILINE)) == 13 and "CIDEr-D" in first.stdout
    assert {"dump features", "pretrain", "finetune", "decode", "pack"} <= set(shell.steps_of(first))
    again = shell.run(command)
    assert shell.steps_of(again) == [] and again.stdout == first.stdout
    assert not [
        log
        for log in root.rglob("*.log")
        if re.search(r"\r|it/s|Warning: .*\.py|\w+Warning", log.read_text(errors="replace"))
    ]


@pytest.mark.parametrize(
    "stages", [(3, 7, 9), pytest.param((*range(1, 13), 4, 7, 8, 8, 9, 9, 10, 11), marks=pytest.mark.slow)]
)
def test_killed_at_seeded_moments_and_with_other_jobs_the_captions_are_the_same(undisturbed, tmp_path, stages):
    command, rng = shell.tiny_recipe(tmp_path, tmp_path, nj=4 if len(stages) > 3 else 2), random.Random(0)
    for stage in sorted(stages):
        kill_in_stage(command, stage, rng.uniform(0, {2: 0.2, 3: 0.8, 5: 0.6, 6: 0.2, 11: 0.8, 12: 3}.get(stage, 12)))
    shell.run(command)
    assert (tmp_path / RANKED).read_text() == (undisturbed[1] / RANKED).read_text()
