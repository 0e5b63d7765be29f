"""The Clotho recipe at its real number of clips, from stage 1 to 14: python -m test.benchmarks.rehearsal

The tables are real. The audio is generated and short, the model is small, and Zenodo and the hub are on loopback.
"""

import argparse
import csv
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from test.benchmarks.rehearsal_corpus import DETECTOR, NAMINGS, SECONDS, Corpus
from test.support import hub, shell, tiny
from test.support.servers import Files, serve

# Laid over the paper's configs, whose batches and names of pretrained models stay.
SMALL_MODEL = {
    "ngpu": 0,
    "aac_args": "--max_epoch 1 --scheduler_conf warmup_steps=10 --optim_conf lr=3e-3 --encoder_conf layer=1 "
    "--model_conf width=16 embedding_hidden_size=16 --postencoder_conf layers=1 heads=2 ffn_size=16 kernel_size=3 "
    "--decoder_conf layers=1 heads=2 ffn_size=16",
    "finetune_args": "--max_epoch 1",
    "inference_args": "--sample_conf candidates=10 max_length=16",
    "metrics": "bleu rouge_l cider_d fense",  # METEOR and SPICE need Java, and see only the 1,045 scored clips
}


@dataclass
class Stage:
    title: str
    started: float = field(default_factory=time.perf_counter)
    seconds: float = 0
    megabytes: float = 0


def megabytes(pid):
    """Of a process and its descendants: their shares of memory now, or the peak of one of them if that is more."""
    total, peak, waiting = 0, 0, [pid]
    while waiting:
        folder = Path("/proc", str(waiting.pop()))
        with suppress(OSError, TypeError):  # it has just ended
            waiting += [child for task in folder.glob("task/*/children") for child in task.read_text().split()]
            total += int(re.search(r"^Pss:\s+(\d+)", (folder / "smaps_rollup").read_text(), re.MULTILINE)[1])
            peak = max(peak, int(re.search(r"VmHWM:\s+(\d+)", (folder / "status").read_text())[1]))
    return max(total, peak) * 1024 / 1e6


def run_recipe(command, env):
    """The stages that run.sh announced, with their costs. Its output goes on to standard error."""
    stages = [Stage("Start")]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, env=env, **options) as process:

        def watch():
            while process.returncode is None:
                stage = stages[-1]
                stage.megabytes = max(stage.megabytes, megabytes(process.pid))
                time.sleep(0.25)

        threading.Thread(target=watch, daemon=True).start()
        for line in process.stdout:
            print(line, end="", file=sys.stderr)
            if re.match(r"Stage \d+: ", line):
                stages.append(Stage(line.removeprefix("Stage ").strip()))
    for stage, ended in zip(stages, [*(stage.started for stage in stages[1:]), time.perf_counter()], strict=True):
        stage.seconds = ended - stage.started
    if process.returncode:
        print_table(stages)
        sys.exit(f"run.sh failed in stage {stages[-1].title}")
    return stages


def print_table(*runs):
    """A run, and its rerun if there was one."""
    columns = ["Seconds", "Peak MB", "Rerun, seconds", "Rerun, peak MB"][: 2 * len(runs)]
    print(f"| Stage | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    wholes = [Stage("All", 0, sum(s.seconds for s in run), max(s.megabytes for s in run)) for run in runs]
    for row in *zip(*runs, strict=True), wholes:
        print(f"| {row[0].title} |", *(f"{stage.seconds:,.1f} | {stage.megabytes:,.0f} |" for stage in row))


def faults(corpus, work):
    """What is wrong with a finished run."""
    with zipfile.ZipFile(next(work.glob("exp/*/submission.zip"))) as package:
        (output,) = (name for name in package.namelist() if name.endswith(".output.csv"))
        rows = list(csv.DictReader(io.StringIO(package.read(output).decode())))
    captioned = sorted(row["file_name"] for row in rows if row["caption_predicted"])
    if captioned != (expected := sorted(row["file_name"] for row in corpus.rows("test"))):
        yield f"The submission has captions for {len(captioned)} files, which are not the {len(expected)} test clips."
    used = (work / "data/audiocaps_train/wav.scp").read_text()
    for number, naming in enumerate(NAMINGS):
        if f"/naming{number}/" not in used:
            yield f"No AudioCaps clip named {naming} was used."


def change_times(work):
    return {path: path.stat().st_mtime_ns for kind in ("ark", "pth", "safetensors") for path in work.rglob(f"*.{kind}")}


def rehearse(corpus, root, options):
    files = {path.name: path.read_bytes() for path in corpus.served.iterdir()}
    work, home = root / "work", root / "home"
    with serve(Files(files)) as zenodo, serve(hub.Hub(corpus.repositories)) as hub_address:
        stand_ins = {
            "address": zenodo,
            "mean_seconds": sum(SECONDS) / 2,
            "md5": {name: hashlib.md5(data).hexdigest() for name, data in files.items()},
            "detector_sha256": hashlib.sha256(files[DETECTOR]).hexdigest(),
        }
        env = shell.environment(
            AUDIOCAPS=corpus.audiocaps,
            PYTHONPATH=f"{Path(__file__).with_name('rehearsal_site')}{os.pathsep}{tiny.ROOT}",
            REHEARSAL_STAND_INS=json.dumps(stand_ins),
        )
        env = {name: value for name, value in (env | hub.environment(hub_address, home)).items() if value is not None}
        command = [*shell.recipe("clotho", workdir=work, stop_stage=14, **SMALL_MODEL), *options]
        stages = run_recipe(command, env)
    before = change_times(work)
    rerun = run_recipe(command, env)  # with both servers gone
    print_table(stages, rerun)
    redone = [f"The rerun wrote {path} again." for path, at in change_times(work).items() if before.get(path) != at]
    if found := [*faults(corpus, work), *redone]:
        sys.exit("\n".join(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, help="keeps the generated corpus, and the run, in its rehearsal/")
    parser.add_argument("--share", type=float, default=1.0, help="of every table's rows, and of the mix-ups")
    parser.add_argument("--no-bad-clips", action="store_true", help="no empty, broken, short or long AudioCaps clips")
    parser.add_argument("--resume", action="store_true", help="go on with the last run in --workdir")
    parser.add_argument("options", nargs="*", help="for run.sh, after --")
    args = parser.parse_args()
    data = Path(os.environ.get("AAC_TEST_DATA", tiny.ROOT.parent / "shared" / "data"))
    if not data.is_dir():
        parser.error(f"needs the reference data, which AAC_TEST_DATA names ({data} does not exist)")
    if not 0 < args.share <= 1:
        parser.error("--share must be above 0 and at most 1")

    with tempfile.TemporaryDirectory() as scratch:
        root = (args.workdir or Path(scratch)).resolve() / "rehearsal"
        print(f"Preparing the corpus in {root}", file=sys.stderr)
        (corpus := Corpus(root / "corpus")).generate(data, args.share, not args.no_bad_clips)
        if not args.resume:
            for name in "work", "home":
                shutil.rmtree(root / name, ignore_errors=True)
        rehearse(corpus, root, args.options)


if __name__ == "__main__":
    main()
