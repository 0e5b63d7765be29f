import io
import re
import sys

import pytest

from espnet2_aac.bin import recipe
from espnet2_aac.train import progress
from espnet2_aac.train.folder import read_summary
from espnet2_aac.train.progress import Display, ProgressTracker


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(stream, monkeypatch, batch_seconds):
    """Epochs 3 and 4 of a resumed run of 5, with two batches each, and a validation that takes as long as a batch."""
    now = [1000.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    tracker = ProgressTracker(5, 2, Display(stream))
    for epoch in 3, 4:
        for _ in tracker.track("ab", epoch, lambda: 2.5):
            now[0] += batch_seconds
        now[0] += batch_seconds
        tracker.end_epoch({"loss": 3.0, "acc": 0.25, "loss_ce": 1.0, "cider_d": 0.391})
    monkeypatch.undo()
    return stream.getvalue()


def test_without_a_terminal_there_is_a_plain_line_an_epoch_and_more_in_a_long_one(monkeypatch):
    figures = "loss 2.500; validation loss 3.000, accuracy 25.0%, CIDEr-D 39.1%"
    assert shown(io.StringIO(), monkeypatch, 10).splitlines() == [
        f"    epoch 3/5: {figures}; 0:01:00 left",
        f"    epoch 4/5: {figures}; 0:00:30 left",
    ]
    assert shown(io.StringIO(), monkeypatch, 600).startswith("    epoch 3/5, 50%: loss 2.500; 0:50:00 left\n")


def test_a_terminal_has_a_line_that_moves(monkeypatch):
    first, second, rest = shown(Terminal(), monkeypatch, 10).split("\r", 2)
    assert first == "\033[K    epoch 3/5, 50%: loss 2.500; 0:00:50 left"
    assert "epoch 3/5, validating" in second and rest.startswith("\033[K    epoch 3/5: ")


def test_the_stored_progress_of_a_run_has_each_epochs_validation_loss(pretrain):
    folder = pretrain("--max_epoch 2").folder
    losses = [epoch["valid.loss"] for epoch in read_summary(folder).history]
    assert [status.valid["loss"] for status in progress.read_progress(folder)] == losses


@pytest.mark.slow
def test_the_step_shows_each_epoch_of_a_job_that_writes_only_to_its_log(work, cli, capsys):
    plan = work.experiment(finetune_args="--max_epoch 5").save_for_run()
    recipe.main(["step", "finetune", str(plan), "--cmd", f"{sys.executable} -m espnet2_aac.bin.launch"])
    found = re.findall(r"^ +epoch (\d)/5: loss (\S+); validation loss (\S+),", capsys.readouterr().err, re.MULTILINE)
    history = list(enumerate(read_summary(work.exp / "finetune").history, 1))[3:]
    assert found == [(str(n), f"{epoch['train.loss']:.3f}", f"{epoch['valid.loss']:.3f}") for n, epoch in history]
    assert not (work.exp / "finetune" / progress.PROGRESS_FILE).exists()
