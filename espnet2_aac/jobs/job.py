"""What every backend shares: the jobs of one call, their logs, and the report of a failure."""

import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.errors import AacError

_SHOWN_LINES = 20
_FULL_DISK_BYTES = 1 << 20


@dataclass(frozen=True)
class Job:
    number: int
    log: Path
    command: tuple[str, ...]  # run as it is, never by way of a shell's parsing

    def start_log(self) -> None:
        """A log begins with its command. Earlier attempts stay above it."""
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(f"# {shlex.join(self.command)}\n")


def substitute(word: str, value: object) -> str:
    """`JOB` as a word of its own, outside any folder's name."""
    return re.sub(r"\bJOB\b(?!.*/)", str(value), word)


def parse_jobs(words: Sequence[str]) -> tuple[list[Job], str]:
    """`[JOB=1:N] LOG COMMAND...` as jobs, and the log's pattern."""
    array = re.fullmatch(r"JOB=(\d+):(\d+)", words[0]) if words else None
    if len(words) < (3 if array else 2):
        raise AacError("expected [JOB=1:N] LOG COMMAND...")
    if array is None:
        return [Job(1, Path(words[0]), tuple(words[1:]))], words[0]
    _, log, *command = words
    numbers = range(int(array[1]), int(array[2]) + 1)
    if not numbers or (len(numbers) > 1 and substitute(log, "") == log):
        raise AacError(f"{words[0]} needs at least one job, and JOB in the name of the log {log}")
    return [Job(n, Path(substitute(log, n)), tuple(substitute(word, n) for word in command)) for n in numbers], log


def job_device(number: int, gpus: int) -> str:
    """The jobs of an array take turns over the first `gpus` that they see. Under a scheduler each sees just its own."""
    import torch

    if not torch.cuda.is_available():
        raise AacError("PyTorch finds no GPU here. To use the CPU, give --ngpu 0 --gpu_inference false")
    return f"cuda:{(number - 1) % min(gpus, torch.cuda.device_count())}"


def last_attempt(log: Path) -> list[str]:
    """The lines after its last command. Kaldi's scripts also end a log with lines like that."""
    lines = log.read_text("utf-8", "replace").splitlines() if log.exists() else []
    starts = [i for i, line in enumerate(lines) if re.match(r"# (?!Accounting|Ended|Finished)", line)]
    return lines[max(starts, default=-1) + 1 :]


def report_failures(failures: Mapping[Job, str], total: int) -> None:
    """Raise with the end of the first failed job's log. `failures` say how each job ended."""
    for job, ending in failures.items():
        attempt = last_attempt(job.log)
        # Our own message says it all. Otherwise the last lines have to.
        own = [index for index, line in enumerate(attempt) if line.startswith("Error: ")]
        shown = attempt[own[0] :][: 2 * _SHOWN_LINES] if own else attempt[-_SHOWN_LINES:]
        if not own and shutil.disk_usage(job.log.parent).free < _FULL_DISK_BYTES:
            ending += ", and the disk is full. Free some space and run the same command again"
        count = f" ({len(failures)} of {total} jobs failed)" if total > 1 else ""
        raise AacError("\n    ".join([f"a job {ending}{count}. Its log is {job.log}:", *shown]))
