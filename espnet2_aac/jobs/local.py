"""Runs jobs as child processes. They stay in the caller's process group, so killing the group ends them."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from espnet2_aac.jobs import MEMORY_ADVICE, Job
from espnet2_aac.progress import LINE_VARIABLE, TERMINAL_VARIABLE


def run_local(jobs: Sequence[Job]) -> dict[Job, str]:
    """Run the jobs side by side on this machine, and return how each failed one ended, in words."""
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
