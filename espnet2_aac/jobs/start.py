"""A step's work as jobs, started through a command of `cmd.sh`."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.errors import AacError
from espnet2_aac.jobs.job import last_attempt, substitute

_MOST_WARNINGS = 20
_WATCH_SECONDS = 0.5


@dataclass(frozen=True)
class Launcher:
    command: Sequence[str]  # in Kaldi's calling form
    gpus: int
    threads: int
    watch: Callable[[], None] | None = None  # called again and again while the jobs run, and once when they end

    def run(self, log: Path, jobs: int | None, words: Sequence[str], locks: Sequence[int]) -> None:
        """Run `words` once, or as an array of `jobs`, and repeat the jobs' warnings.

        Local jobs inherit the `locks`, so one that outlives its run still keeps other runs from its output.
        """
        array = [f"JOB=1:{jobs}"] if jobs else []
        command = [*self.command, "--gpu", str(self.gpus), "--num-threads", str(self.threads), *array, str(log), *words]
        env = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self.threads))
        try:
            launcher = subprocess.Popen(command, env=env, pass_fds=locks)
        except FileNotFoundError as error:
            raise AacError(f"cmd.sh: there is no command {self.command[0]!r}") from error
        try:
            status = self._wait(launcher)
        except KeyboardInterrupt:
            launcher.terminate()
            launcher.wait()  # it ends or cancels its jobs
            raise
        if status:
            raise SystemExit(status if status > 0 else 128 - status)  # it has said why
        logs = [Path(substitute(str(log), job)) for job in range(1, jobs + 1)] if jobs else [log]
        warnings = list(
            dict.fromkeys(line for own in logs for line in last_attempt(own) if line.startswith("Warning: "))
        )
        for line in warnings[:_MOST_WARNINGS]:
            print(line, file=sys.stderr)
        if len(warnings) > _MOST_WARNINGS:
            print(
                f"Warning: {len(warnings) - _MOST_WARNINGS:,} more are in {substitute(str(log), '*')}", file=sys.stderr
            )

    def _wait(self, launcher: subprocess.Popen[bytes]) -> int:
        while self.watch and launcher.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(_WATCH_SECONDS)
            self.watch()
        return launcher.wait()
