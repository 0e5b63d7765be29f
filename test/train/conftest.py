import pytest

from espnet2_aac.cache.results import bring_up_to_date
from espnet2_aac.tasks.aac import AACTask
from test.model.test_pretrained import write_model


@pytest.fixture(scope="package")
def scratch(finished, tmp_path_factory):
    """One copy of the tiny experiment, for tests that only add folders to it."""
    return finished.copy_to(tmp_path_factory.mktemp("train") / "work")


@pytest.fixture
def pretrain(scratch):
    """Run only the training of a short pre-training phase, with the given `--aac_args`, and return its run."""

    def train(args, **options):
        options |= {"tag": f"t{len(list(scratch.exp.parent.iterdir()))}"}
        options["aac_args"] = f"--use_tensorboard false --max_epoch 1 --epoch_clips 8 {args}"
        bring_up_to_date(lambda: scratch.experiment(**options).workspace.parts)
        scratch.output("pretrain", **options).begin()
        AACTask.train(scratch.output("pretrain", **options).run, ngpu=0)
        return scratch.output("pretrain", **options).run

    return train


@pytest.fixture(scope="package")
def language_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("language_model"))
