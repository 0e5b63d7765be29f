"""What the files beside a phase's checkpoints say about it."""

import torch

from espnet2_aac.model_io.card import read_card
from espnet2_aac.train.folder import read_summary


def test_a_card_counts_only_the_updates_that_patience_allowed(work):
    args = "--max_epoch 9 --epoch_clips 8 --patience 0 --early_stopping_criterion valid loss max"  # the loss falls
    work.run(last="pretrain", tag="early", aac_args=args)
    folder = work.root / "exp/early/pretrain"
    [phase], epochs = read_card(folder).history, len(read_summary(folder).history)
    reporter = torch.load(folder / "checkpoint.pth", weights_only=False)["reporter"]
    batches = reporter["stats"][epochs]["train"]["total_count"]
    assert epochs < 9 and phase.updates == batches // phase.settings["accum_grad"]
    assert phase.planned_updates == phase.updates // epochs * 9
    assert work.run(last="pretrain", tag="early", aac_args=args) == []
