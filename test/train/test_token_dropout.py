import pytest
import torch

from espnet2_aac.train import AUGMENTATIONS


def test_the_given_share_of_steps_goes_and_the_rest_keep_their_order():
    torch.manual_seed(0)
    kept = AUGMENTATIONS.build("token_dropout", {"share": 0.3}).tokens(torch.arange(20_000.0).view(-1, 2, 1))
    assert len(kept) == pytest.approx(7000, abs=200)
    assert (kept.flatten().diff() > 0).all() and (kept[:, 1] == kept[:, 0] + 1).all()


def test_enough_steps_stay_for_the_downsampler():
    torch.manual_seed(0)
    drop = AUGMENTATIONS.build("token_dropout", {"share": 0.99, "min_steps": 3}).tokens
    assert min(len(drop(torch.ones(5, 1, 1))) for _ in range(50)) == 3
    assert len(drop(torch.ones(2, 1, 1))) == 2
