import pytest
import torch

from espnet2_aac.errors import AacError
from espnet2_aac.model_io.load import load_model
from espnet2_aac.tasks.aac import AACTask
from test.train.test_training import arguments, equal, weights

AVERAGE = "valid.acc.ave.pth"


def assert_is_mean(state, folder, epochs):
    states = [weights(folder, f"{epoch}epoch.pth") for epoch in epochs]
    assert not equal(*states[:2])
    for key, value in state.items():
        if value.is_floating_point():
            torch.testing.assert_close(value, torch.stack([epoch[key] for epoch in states]).mean(dim=0))


def test_the_average_is_fine_tuned_from_decoded_and_packed(work):
    options = {
        "tag": "averaged",
        "aac_args": "--keep_nbest_models 2",
        "finetune_args": f"--start_from {AVERAGE} --keep_nbest_models 5",
        "inference_aac_model": AVERAGE,
    }
    exp = work.root / "exp/averaged"
    work.run(last="pack", **options)
    assert_is_mean(AACTask.build_model(arguments(work, **options)).state_dict(), exp / "pretrain", (1, 2))
    packed = load_model(exp / "model.zip", True).model.state_dict(prefix="model.")
    assert_is_mean(packed, exp / "finetune", (1, 2, 3))
    assert (exp / "finetune" / AVERAGE).resolve().name == "valid.acc.ave_3best.pth"
    assert work.run(last="pack", **options) == []

    with pytest.raises(AacError, match=f"start_from was {AVERAGE} and is now None"):
        work.run(last="finetune", **options | {"finetune_args": "--keep_nbest_models 5"})
    data = bytearray((path := exp / "finetune/1epoch.pth").read_bytes())
    data[data.index(weights(path.parent, path.name)["model.downsample.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(AacError, match="1epoch.pth: damaged"):
        work.run(last="finetune", **options | {"finetune_args": options["finetune_args"] + " --max_epoch 4"})
    assert not (exp / "finetune" / AVERAGE).exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"finetune_args": f"--start_from {AVERAGE}"}, "pretrain keeps only one epoch"),
        ({"finetune_args": "--start_from 9epoch.pth"}, "has no checkpoint 9epoch.pth. There are: .*2epoch.pth"),
        ({"finetune_args": "--start_from average"}, "expected the name of a checkpoint"),
        ({"aac_args": "--start_from 1epoch.pth"}, "no phase comes before pretrain"),
    ],
)
def test_a_start_that_is_not_there_is_refused(finished, options, message):
    with pytest.raises(AacError, match=message):
        (training := finished.output("finetune", tag="other", pretrain_tag="tiny", **options)).check_config()
        training.is_current()


@pytest.mark.parametrize("first", ["finetune", "decode"])
def test_decoding_an_average_of_one_epoch_is_refused(work, first):
    with pytest.raises(AacError, match=f"{AVERAGE}, but finetune keeps only one epoch"):
        work.run(first, inference_aac_model=AVERAGE)
