from collections import Counter

import numpy as np
import pytest

from espnet2_aac.errors import AacError
from espnet2_aac.tasks.aac import AACTask
from espnet2_aac.train.batches import Mixture
from test.train.test_training import ONE_DEVICE, arguments


def test_sets_come_in_their_proportions_and_each_clip_as_often_as_the_others_of_its_set():
    mixture = Mixture([7, 100, 30], [2, 1, 1])
    epochs = [mixture.draw(40, 0, epoch) for epoch in range(1, 11)]
    for drawn in epochs:
        sets = np.digitize(drawn, [7, 107])
        assert np.bincount(sets).tolist() == [20, 10, 10] and sets.tolist() != sorted(sets)
    visits = np.bincount(np.concatenate(epochs))
    assert [set(part) for part in np.split(visits, [7, 107])] == [{28, 29}, {1}, {3, 4}]
    assert mixture.draw(40, 0, 3).tolist() == epochs[2].tolist() != mixture.draw(40, 1, 3).tolist()


def test_a_set_that_would_never_be_drawn_is_refused():
    with pytest.raises(AacError, match="a set gets none"):
        Mixture([5, 5], [1000, 1]).draw(10, 0, 1)


def test_pre_training_draws_by_the_configs_weights_and_fine_tuning_does_not_inherit_them(finished):
    options = {"pretrain_sets": "synth_train", "aac_args": "--epoch_clips 20 --set_weights synth_train=1 mixups=3"}
    loader = AACTask.build_iter_factory(arguments(finished, "pretrain", **options), ONE_DEVICE, "train")
    assert Counter(key.startswith("mix-") for keys, _ in loader.build_iter(1) for key in keys) == {True: 15, False: 5}
    assert finished.experiment(**options).finetune.set_weights == {}


@pytest.mark.parametrize(
    ("weights", "message"),
    [("mixups=1", "'synth_train' has no weight"), ("mixup=1", "closest: 'mixups'"), ("mixups=0", "must be")],
)
def test_every_set_needs_a_weight_under_its_name(finished, weights, message):
    with pytest.raises(AacError, match=message):
        finished.output("pretrain", pretrain_sets="synth_train", aac_args=f"--set_weights {weights}").check_config()
