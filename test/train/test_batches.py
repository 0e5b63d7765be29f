import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers import get_linear_schedule_with_warmup

from espnet2_aac.config.training import SpecAugConf, TrainConfig
from espnet2_aac.errors import AacError
from espnet2_aac.train.augment import SpecAugment, build_augmenter
from espnet2_aac.train.batches import EpochPlan, validation_batches
from espnet2_aac.train.optimizer import WarmupLinearDecay, parameter_groups
from test.support import tiny


@given(st.integers(2, 500), st.integers(2, 32), st.integers(1, 4), st.integers(1, 4))
def test_an_epoch_visits_each_clip_once_in_whole_updates_of_batches_of_two_or_more(clips, size, accumulation, devices):
    plan = EpochPlan(clips, size, accumulation, devices)
    assume(min(clips, size * accumulation) >= 2 * plan.accumulation * devices)
    ranks = [plan.batches(clips, 0, 1, rank) for rank in range(devices)]
    assert sorted(np.concatenate([batch for batches in ranks for batch in batches])) == list(range(clips))
    assert {len(batches) for batches in ranks} == {plan.updates * plan.accumulation}
    assert min(len(batch) for batches in ranks for batch in batches) >= 2


@pytest.mark.parametrize("devices", [1, 2, 3, 4, 8])
def test_the_papers_updates_hold_the_same_clips_on_any_number_of_devices(devices):
    def first_update(plan):
        return {
            i for rank in range(plan.devices) for b in plan.batches(3839, 0, 1, rank)[: plan.accumulation] for i in b
        }

    plan = EpochPlan(3839, 32, 4, devices)
    assert 40 * plan.updates == 1200
    assert first_update(plan) == first_update(EpochPlan(3839, 32, 4, 1)) and len(first_update(plan)) == 128
    assert len(plan.batches(3839, 0, 1, 0)[0]) == {3: 22, 8: 16}.get(devices, 32)


def test_an_epoch_can_be_longer_than_its_set():
    assert np.bincount(np.concatenate(EpochPlan(30, 4, 1, 1).batches(10, 0, 1, 0))).tolist() == [3] * 10


def test_too_few_clips_for_an_update_are_an_error():
    with pytest.raises(AacError, match="too few"):
        EpochPlan(7, 32, 4, 1).batches(7, 0, 1, 0)


def test_validation_gives_every_device_as_many_batches_and_drops_no_clip():
    ranks = [validation_batches(7, 2, 3, rank) for rank in range(3)]
    assert {len(batches) for batches in ranks} == {2}
    assert sorted(np.concatenate([batch for batches in ranks for batch in batches])) == list(range(7))


def test_the_schedule_is_transformers_linear_one_and_ends_at_zero():
    optimizers = [torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2e-5) for _ in range(2)]
    ours, theirs = WarmupLinearDecay(optimizers[0], 1000), get_linear_schedule_with_warmup(optimizers[1], 1000, 1200)
    ours.set_total(1200)
    for _ in range(1200):
        assert optimizers[0].param_groups[0]["lr"] == pytest.approx(theirs.get_last_lr()[0])
        optimizers[1].step(), ours.step(), theirs.step()
    assert optimizers[0].param_groups[0]["lr"] == 0


def test_biases_and_norms_are_not_decayed():
    model = tiny.caption_model()
    decayed = {id(parameter) for parameter in parameter_groups(model)[0]["params"]}
    matrices = torch.nn.Linear | torch.nn.Embedding | torch.nn.Conv1d
    assert decayed == {id(layer.weight) for layer in model.modules() if isinstance(layer, matrices)}
    assert parameter_groups(model)[1]["weight_decay"] == 0


def test_specaugment_has_the_papers_widths():
    torch.manual_seed(0)
    one_mask_each = SpecAugment(time_warp_window=0, freq_masks=1, time_masks=1)
    masked = [one_mask_each.spectrogram(torch.ones(200, 128)) == 0 for _ in range(600)]
    assert max(int(mask.all(0).sum()) for mask in masked) == 63
    assert max(int(mask.all(1).sum()) for mask in masked) == 23
    ramp = torch.arange(200.0)[:, None].expand(200, 128)
    shifts = [(SpecAugment(freq_masks=0, time_masks=0).spectrogram(ramp) - ramp).abs().max() for _ in range(50)]
    assert 3 < max(shifts) < 5.5
    assert SpecAugConf() == SpecAugConf(5, freq_masks=2, freq_mask_ratio=0.5, time_masks=5, time_mask_ratio=0.12)


def test_the_token_grid_is_masked_by_whole_bands_and_steps_of_each_clips_own_length():
    torch.manual_seed(0)
    augmenter = build_augmenter(TrainConfig(specaug_conf=SpecAugConf(freq_masks=1, time_masks=1)), False, False)
    lengths = torch.tensor([400, 1600])
    grids = (
        torch.stack([augmenter.tokens(torch.ones(2, 1600, 1), lengths, 8)[0][0, :400].view(50, 8) for _ in range(300)])
        == 0
    )
    bands, steps = grids.all(1), grids.all(2)
    assert torch.equal(grids, bands[:, None, :] | steps[:, :, None])
    assert (bands.sum(1).max(), steps.sum(1).max()) == (4, 5)
    assert bands.any(0).all()
