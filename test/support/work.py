"""A work folder whose steps run in this process, without the imports that each job of run.sh waits for."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from espnet2_aac.corpora.synth import prepare_synth
from espnet2_aac.recipe.configure import configure
from espnet2_aac.recipe.steps import STEPS, prepare_run, run_step
from test.support import tiny

ORDER = [name for name, step in STEPS.items() if step.stage]


@dataclass
class Work:
    root: Path
    options: dict
    jobs: int = 1

    @classmethod
    def create(cls, root, configs):
        prepare_synth(root / "data", scale=0.05)
        return cls(root, tiny.shell_defaults() | tiny.write_configs(configs))

    def copy_to(self, root):
        """Copy the work folder. The copy's data directories still name the original's audio files."""
        shutil.copytree(self.root, root, symlinks=True)
        return Work(root, self.options)

    def experiment(self, **changes):
        return configure(self.options | {"workdir": str(self.root)} | changes)

    def run(self, first="format_audio", last="score", *, sets=(), **changes):
        """Run the steps from `first` to `last` with changed options, and return those that had work for a job."""
        names = [first] if first == "ablation" else ORDER[ORDER.index(first) : ORDER.index(last) + 1]
        names = ["load_parts"] * ((STEPS[first].stage or 12) <= 9) + names
        plan = self.experiment(**changes)
        prepare_run(plan, STEPS[first].stage or 12, STEPS[names[-1]].stage or 12)
        return [name for name in names if self._run_step(name, sets, plan)]

    def _run_step(self, name, sets, plan):
        def load_plan():  # as in a new process, with nothing cached
            return replace(plan)

        def run_jobs(work, _):
            for job in range(self.jobs):
                results = STEPS[name].outputs(load_plan(), *sets)
                for index, piece in work[job :: self.jobs]:
                    results[index].make(piece, "cpu")

        return run_step(name, load_plan, sets, run_jobs)

    def outputs(self, step, **changes):
        return STEPS[step].outputs(self.experiment(**changes))

    def output(self, step, **changes):
        return self.outputs(step, **changes)[0]

    @property
    def exp(self):
        return self.root / "exp" / "tiny"

    @property
    def decoded(self):
        return self.exp / "decode" / "decode" / "synth_test"


def snapshot(folder):
    """Return the time and bytes of every file and folder below a folder."""
    return {
        str(path.relative_to(folder)): (path.lstat().st_mtime_ns, path.read_bytes() if path.is_file() else None)
        for path in folder.rglob("*")
    }
