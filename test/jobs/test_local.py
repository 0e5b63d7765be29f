import errno
import os
import pty
import signal
import subprocess
import sys
import termios

import pytest
import torch

from espnet2_aac.data.atomic import atomic_open
from espnet2_aac.errors import explain
from espnet2_aac.jobs.slurm import read_options
from test.support import shell, tiny

LAUNCH = [sys.executable, "-m", "espnet2_aac.bin.launch"]


def test_arguments_are_never_read_by_a_shell_and_a_log_begins_with_its_command(tmp_path):
    word = f"$(touch {tmp_path}/ran); 'JOB/x' \"`id`\""
    shell.run([*LAUNCH, "--gpu", "0", "JOB=1:2", tmp_path / "JOB dir/a.JOB.log", "echo", "JOB", word])
    command, output = (tmp_path / "JOB dir/a.2.log").read_text().splitlines()
    assert command.startswith("# echo 2 ") and output == f"2 {word}" and not (tmp_path / "ran").exists()


def test_a_failure_names_the_log_and_shows_its_end(tmp_path):
    error = shell.run(
        [*LAUNCH, "JOB=1:3", tmp_path / "a.JOB.log", "sh", "-c", 'seq 100; [ "$0" != 2 ]', "JOB"], succeeds=False
    ).stderr
    assert f"(1 of 3 jobs failed). Its log is {tmp_path}/a.2.log" in error and error.endswith("99\n    100\n")
    assert (
        "lower batch_size" in shell.run([*LAUNCH, tmp_path / "b.log", "sh", "-c", "kill -9 $$"], succeeds=False).stderr
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_jobs_share_the_process_group_and_end_with_the_launcher(tmp_path, number):
    command = [
        *LAUNCH,
        tmp_path / "a.log",
        "sh",
        "-c",
        'echo $$ > "$0.new"; mv "$0.new" "$0"; exec sleep 100',
        tmp_path / "pid",
    ]
    with subprocess.Popen(command, start_new_session=True, preexec_fn=shell.interruptible) as launcher:
        shell.wait_until((tmp_path / "pid").exists)
        assert os.getpgid(job := int((tmp_path / "pid").read_text())) == launcher.pid
        launcher.send_signal(number)
    with pytest.raises(ProcessLookupError):
        os.kill(job, 0)


def test_a_jobs_progress_reaches_the_terminal_and_not_its_log(tmp_path):
    script = (
        "from espnet2_aac.progress import progress; import time; [time.sleep(.1) for _ in progress(range(4), 'work')]"
    )
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run([*LAUNCH, tmp_path / "a.log", sys.executable, "-c", script], stderr=terminal, check=True)
    os.set_blocking(screen, False)
    assert b"work:  50%" in os.read(screen, 10000)
    assert len((tmp_path / "a.log").read_text().splitlines()) == 1


def test_a_full_disk_is_named_even_behind_torchs_own_error():
    with pytest.raises((RuntimeError, OSError)) as raised, open("/dev/full", "wb", buffering=0) as full:
        torch.save(torch.zeros(100_000), full)
    assert explain(raised.value).startswith("the disk is full")


def test_a_failed_write_keeps_the_old_file_and_leaves_no_part(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError) as raised, atomic_open(tmp_path / "a") as stream:
        stream.write(b"new")
        raise OSError(errno.ENOSPC, "full")
    assert f"while writing {tmp_path}/a." in explain(raised.value)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_running_out_of_memory_is_named():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert "out of memory" in explain(raised.value) == explain(torch.OutOfMemoryError("CUDA out of memory"))
    assert explain(KeyError("a bug keeps its traceback")) is None


def test_gpu_jobs_get_the_gpu_section_of_the_slurm_config():
    assert read_options(tiny.TEMPLATE / "conf/slurm.conf", 0) == ["--time=12:00:00", "--mem=16G"]
    assert read_options(tiny.TEMPLATE / "conf/slurm.conf", 2)[2:] == ["--gres=gpu:2", "--time=48:00:00", "--mem=48G"]
