"""Starts jobs in Kaldi's calling form, on this machine or through Slurm.

This module parses a call, runs its jobs on this machine, and reports their failures.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.errors import AacError
from espnet2_aac.progress import LINE_VARIABLE, TERMINAL_VARIABLE

MEMORY_ADVICE = (
    "In training, lower batch_size and raise accum_grad to match, in the fine-tuning config too. In decoding, "
    "lower batch_size in the inference config, or --inference_nj. Elsewhere, lower --nj"
)
_SHOWN_LINES = 20
_FULL_DISK_BYTES = 1 << 20


@dataclass(frozen=True)
class Job:
    """One command to run, with its number in the job array and its log file."""

    number: int
    log: Path
    command: tuple[str, ...]  # run as it is, never parsed by a shell

    def start_log(self) -> None:
        """Append the job's command to its log, below any earlier attempts."""
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(f"# {shlex.join(self.command)}\n")


def fill_in_job(word: str, value: object) -> str:
    """Replace the placeholder `JOB` in `word` by `value`, except inside a longer word or a folder's name."""
    return re.sub(r"\bJOB\b(?!.*/)", str(value), word)


def parse_jobs(words: Sequence[str]) -> tuple[list[Job], str]:
    """Return the jobs that `[JOB=1:N] LOG COMMAND...` stands for, and LOG as it was given.

    Raises:
        AacError: If the words do not have that form, or several jobs would share one log.
    """
    array = re.fullmatch(r"JOB=(\d+):(\d+)", words[0]) if words else None
    if len(words) < (3 if array else 2):
        raise AacError("expected [JOB=1:N] LOG COMMAND...")
    if array is None:
        return [Job(1, Path(words[0]), tuple(words[1:]))], words[0]
    _, log, *command = words
    numbers = range(int(array[1]), int(array[2]) + 1)
    if not numbers or (len(numbers) > 1 and fill_in_job(log, "") == log):
        raise AacError(f"{words[0]} needs at least one job, and JOB in the name of the log {log}")
    return [Job(n, Path(fill_in_job(log, n)), tuple(fill_in_job(word, n) for word in command)) for n in numbers], log


def last_attempt(log: Path) -> list[str]:
    """Return the lines that the latest run of a job wrote to its log.

    A run begins with a line of `# COMMAND`. The similar lines with which Kaldi's scripts end a log begin none.
    """
    lines = log.read_text("utf-8", "replace").splitlines() if log.exists() else []
    starts = [i for i, line in enumerate(lines) if re.match(r"# (?!Accounting|Ended|Finished)", line)]
    return lines[max(starts, default=-1) + 1 :]


def report_failures(failures: Mapping[Job, str], total: int) -> None:
    """Raise an `AacError` that shows the first failed job's error message, or else the end of its log.

    Args:
        failures: How each failed job ended, in words. If it is empty, nothing is raised.
        total: How many jobs ran.
    """
    for job, ending in failures.items():
        attempt = last_attempt(job.log)
        errors = [index for index, line in enumerate(attempt) if line.startswith("Error: ")]
        shown = attempt[errors[0] :][: 2 * _SHOWN_LINES] if errors else attempt[-_SHOWN_LINES:]
        if not errors and shutil.disk_usage(job.log.parent).free < _FULL_DISK_BYTES:
            ending += ", and the disk is full. Free some space and run the same command again"
        count = f" ({len(failures)} of {total} jobs failed)" if total > 1 else ""
        raise AacError("\n    ".join([f"a job {ending}{count}. Its log is {job.log}:", *shown]))


def run_local(jobs: Sequence[Job]) -> dict[Job, str]:
    """Run the jobs side by side on this machine, and return how each failed one ended, in words.

    They stay in the caller's process group, so killing the group ends them.
    """
    terminal = {TERMINAL_VARIABLE: os.ttyname(sys.stderr.fileno())} if sys.stderr.isatty() else {}
    processes: dict[Job, subprocess.Popen[bytes]] = {}
    try:
        for line, job in enumerate(jobs):
            job.start_log()
            with job.log.open("ab") as log:
                processes[job] = subprocess.Popen(
                    job.command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | terminal | {LINE_VARIABLE: str(line)},
                    close_fds=False,  # a job that outlives its run keeps its outputs' locks
                )
        return {job: _describe_exit(status) for job, process in processes.items() if (status := process.wait())}
    finally:
        for process in processes.values():
            process.terminate()
        for process in processes.values():
            try:
                process.wait(timeout=10)
            except subprocess.TimeoutExpired:
                process.kill()


def _describe_exit(status: int) -> str:
    """Put a failed process's exit status into words that follow "a job"."""
    if status == -signal.SIGKILL:
        return f"was killed, perhaps for lack of memory. {MEMORY_ADVICE}"
    return f"was ended by signal {-status}" if status < 0 else f"failed with status {status}"
