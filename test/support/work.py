"""A work folder whose steps run in this process, without the imports that each job of run.sh waits for."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.corpora.synth import prepare_synth
from espnet2_aac.recipe.configure import configure
from espnet2_aac.recipe.steps import build_step
from espnet2_aac.recipe.training import Training
from test.support import tiny

STEPS = (
    "format_audio", "check_model", "dump_features", "embed_captions", "mixups", "mix_audio", "dump_mixup_features",
    "embed_mixup_captions", "pretrain", "finetune", "import_model", "format_for_decoding", "decode", "rerank", "score",
    "pack",
)  # fmt: skip


@dataclass
class Work:
    root: Path
    options: dict

    @classmethod
    def create(cls, root, configs):
        prepare_synth(root / "data", scale=0.05)
        return cls(root, tiny.shell_defaults() | tiny.write_configs(configs))

    def copy_to(self, root):
        """Its data directories still name the original's audio files."""
        shutil.copytree(self.root, root, symlinks=True)
        return Work(root, self.options)

    def experiment(self, **changes):
        return configure(self.options | {"workdir": str(self.root)} | changes)

    def run(self, first="format_audio", last="score", *, experiment=None, jobs=1, **changes):
        """Returns the steps that had work."""
        from espnet2_aac.tasks.aac import AACTask

        done = []
        for name in STEPS[STEPS.index(first) : STEPS.index(last) + 1]:

            def fresh(name=name):  # as in a new process, with nothing cached
                current = experiment() if experiment else self.experiment(**changes)
                return Training(current, name) if name in ("pretrain", "finetune") else build_step(name, current)

            if not (step := fresh()).pending():
                continue
            done.append(name)
            if isinstance(step, Training):
                AACTask.main(cmd=["--config", str(step.folder / "train.yaml")])
            else:
                for job in range(1, jobs + 1):
                    fresh().run(job, jobs)
            assert fresh().pending() == 0
        return done

    @property
    def exp(self):
        return self.root / "exp" / "tiny"

    @property
    def decoded(self):
        return self.exp / "decode" / "decode" / "synth_test"
