"""Jobs as one Slurm array."""

import getpass
import os
import re
import shlex
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.cache.keys import digest
from espnet2_aac.data.tables import read_text
from espnet2_aac.errors import AacError
from espnet2_aac.jobs.job import Job, substitute

_LONGEST_POLL_SECONDS = 30
_PATIENCE_SECONDS = 600  # with a controller that does not answer
_FILE_SYSTEM_LAG_SECONDS = 5


def read_options(path: Path, gpus: int) -> list[str]:
    """sbatch options, as on its command line. Those below `[gpu]` are added for jobs that need a GPU."""
    options = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            words = shlex.split(line.strip().removeprefix("#SBATCH"), comments=True)
        except ValueError as error:
            raise AacError(f"{path}, line {number}: {error}") from error
        if [word.lower() for word in words] == ["[gpu]"]:
            if not gpus:
                break
        elif words and not words[0].startswith("-"):
            raise AacError(f"{path}, line {number}: expected an sbatch option such as --time=1:00:00, or [gpu]")
        else:
            options += [word.replace("{gpus}", str(gpus)) for word in words]
    return options


def run_slurm(jobs: Sequence[Job], log_pattern: str, options: Sequence[str], threads: int) -> dict[Job, str]:
    """Submit and wait. Returns how each failed job ended."""
    _cancel(name := job_name(Path(log_pattern)))  # a killed run's jobs live on, and would write the same files
    for job in jobs:
        job.start_log()
        _status_file(job).unlink(missing_ok=True)
    output = substitute(str(Path(log_pattern).absolute()).replace("%", "%%"), "%a")
    array = f"--array={jobs[0].number}-{jobs[-1].number}"
    ours = (array, f"--job-name={name}", f"--output={output}", "--open-mode=append", "--export=ALL")
    try:
        _slurm("sbatch", "--nodes=1", "--ntasks=1", f"--cpus-per-task={threads}", *options, *ours, script=_script(jobs))
        _wait(name)
    except KeyboardInterrupt:
        _cancel(name)
        raise
    if not all(_status_file(job).exists() for job in jobs):
        time.sleep(_FILE_SYSTEM_LAG_SECONDS)
    return {job: ending for job in jobs if (ending := _ending(job))}


def job_name(log: Path) -> str:
    """`<step>-<tag>-<hash of the log's path>`, so that runs with other logs never cancel each other's jobs."""
    experiments = Path(os.environ.get("AAC_WORKDIR", "."), "exp").absolute()
    tag = log.absolute().relative_to(experiments).parts[:1] if log.absolute().is_relative_to(experiments) else ()
    return re.sub(r"[^\w.-]", "_", "-".join([log.name.partition(".")[0], *tag, digest(log.resolve())[:8]]))


def _script(jobs: Sequence[Job]) -> str:
    """Each task records its exit status, since a cluster need not keep accounts that we could ask."""
    cases = [
        f"{job.number}) {shlex.join(job.command)}; status=$?; echo $status > {shlex.quote(str(_status_file(job)))};;"
        for job in jobs
    ]
    return "\n".join(["#!/bin/sh", 'case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac", "exit $status", ""])


def _status_file(job: Job) -> Path:
    return job.log.absolute().with_name(f".{job.log.name}.status")


def _ending(job: Job) -> str | None:
    status = _status_file(job).read_text().strip() if _status_file(job).exists() else ""
    if status in ("", "137", "143"):
        return "was cancelled, or ran out of time or memory (see the Slurm config)"
    return None if status == "0" else f"failed with status {status}"


def _cancel(name: str) -> None:
    _slurm("scancel", f"--name={name}", f"--user={getpass.getuser()}")
    _wait(name)


def _wait(name: str) -> None:
    started = answered = time.monotonic()
    while True:
        try:
            if not _slurm("squeue", "--noheader", "--all", f"--name={name}", f"--user={getpass.getuser()}").strip():
                return
            answered = time.monotonic()
        except AacError:
            if time.monotonic() - answered > _PATIENCE_SECONDS:
                raise
        time.sleep(min(_LONGEST_POLL_SECONDS, 0.5 + (time.monotonic() - started) / 20))


def _slurm(*command: str, script: str = "") -> str:
    # Inside an allocation, its variables would become the new job's requests. Others would filter the queue.
    inherited: tuple[str, ...] = ("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_")
    if "SLURM_JOB_ID" in os.environ:
        inherited += ("CUDA_VISIBLE_DEVICES",)
    env = {
        key: value for key, value in os.environ.items() if key.startswith("SLURM_CONF") or not key.startswith(inherited)
    }
    try:
        result = subprocess.run(command, input=script, env=env, capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        raise AacError(f"{command[0]} is not installed here; choose the local backend in cmd.sh") from error
    if result.returncode:
        raise AacError(f"{command[0]} failed: {result.stderr.strip()}. Check the Slurm config")
    return result.stdout
