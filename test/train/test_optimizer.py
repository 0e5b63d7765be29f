import warnings

import pytest
import torch
from espnet2.schedulers.abs_scheduler import AbsBatchStepScheduler, AbsEpochStepScheduler
from espnet2.tasks.abs_task import optim_classes, scheduler_classes

from espnet2_aac.config import parse_overrides
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained.weights import load_checkpoint
from espnet2_aac.train.optimizer import build_optimizer

SCHEDULERS = {
    "steplr": "step_size=2",
    "multisteplr": "milestones=[2]",
    "exponentiallr": "gamma=0.5",
    "cosineannealinglr": "T_max=3",
    "piecewiselinearwarmuplr": "warmup_steps_list=[0,2] warmup_lr_list=[0,2e-4]",
    "cycliclr": "base_lr=1e-5 max_lr=2e-4",
    "onecyclelr": "max_lr=2e-4 total_steps=10",
    "cosineannealingwarmrestarts": "T_0=3",
    "cosineannealingwarmuprestarts": "first_cycle_steps=3 max_lr=2e-4 min_lr=0",
    "exponentialdecaywarmup": "max_lr=2e-4 min_lr=1e-5 total_steps=10",
}


def config(args):
    return TrainConfig.from_conf(parse_overrides(args, "the test"), "the test")


@pytest.mark.parametrize("name", sorted(optim_classes.keys() - {"lbfgs"}))
def test_each_optimiser_takes_a_step_at_the_given_rate(name):
    layer = torch.nn.Linear(2, 2)
    before, optimizer = layer.weight.clone(), build_optimizer(config(f"--optim {name} --optim_conf lr=0.25"), layer)
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.25] and (layer.weight < before).all()


def test_adamw_is_fused_unless_the_config_chooses_another_implementation():
    default, chosen = (build_optimizer(config(a), torch.nn.Linear(1, 1)) for a in ("", "--optim_conf foreach=true"))
    assert default.defaults["fused"] and chosen.defaults["foreach"] and not chosen.defaults["fused"]


@pytest.mark.parametrize("name", sorted(scheduler_classes.keys() - {"lambdalr"}))
def test_each_scheduler_is_one_that_espnet_steps_and_can_resume(name, tmp_path):
    settings = config(f"--scheduler {name} --scheduler_conf {SCHEDULERS.get(name, '{}')}")
    with warnings.catch_warnings(action="ignore"):  # noamlr calls itself deprecated
        scheduler = scheduler_classes[name](
            build_optimizer(settings, torch.nn.Linear(1, 1)), **settings.trainer.scheduler_conf
        )
    assert isinstance(scheduler, AbsBatchStepScheduler | AbsEpochStepScheduler)
    torch.save(scheduler.state_dict(), tmp_path / "state.pth")
    assert load_checkpoint(tmp_path / "state.pth") == scheduler.state_dict()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--optim lbfgs", "optim_conf of lbfgs"),
        ("--optim_conf differentiable=true", "optim_conf of adamw"),
        ("--optim_conf foreach=true fused=true", "optim_conf of adamw"),
        ("--scheduler_conf warmup_steps=-1", "warmup_steps"),
        ("--scheduler none --scheduler_conf warmup_steps=5", "there is no scheduler"),
        ("--scheduler lambdalr --scheduler_conf lr_lambda=0.5", "scheduler_conf of lambdalr"),
        ("--scheduler warmuplr --scheduler_conf warmup_steps=0", "scheduler_conf of warmuplr"),
        ("--scheduler onecyclelr --scheduler_conf max_lr=0.1 total_steps=10", "same value"),
        ("--scheduler cosineannealingwarmuprestarts --scheduler_conf first_cycle_steps=9", "same value"),
        ("--scheduler piecewiselinearwarmuplr", "same value"),
        (f"--scheduler onecyclelr --scheduler_conf {SCHEDULERS['onecyclelr']} --optim_conf betas=[0.5,0.9]", "betas"),
        ("--scheduler reducelronplateau --val_scheduler_criterion valid acc", "mode: max"),
        ("--scheduler warmupreducelronplateau --scheduler_conf mode=max", "mode: min"),
        ("--patience -1", "patience must be at least 0"),
    ],
)
def test_a_setting_that_would_be_ignored_or_crash_later_is_refused_before_training(args, message):
    with pytest.raises(AacError, match=message):
        build_optimizer(config(args), torch.nn.Linear(1, 1))
