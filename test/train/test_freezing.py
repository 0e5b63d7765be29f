import pytest
import torch

from espnet2_aac.errors import AacError
from espnet2_aac.tasks.aac import AACTask
from espnet2_aac.train.objective import ESPnetAACModel
from test.train.test_training import ONE_DEVICE, arguments, equal, weights

HEAD = "model.embedding_head"


def part(state, *prefixes):
    return {key: value for key, value in state.items() if key.startswith(prefixes)}


def test_frozen_parts_keep_their_weights_and_statistics_in_every_checkpoint(pretrain, scratch):
    frozen = "model.postencoder", f"{HEAD}.1.weight", f"{HEAD}.1.bias"
    args = f"--freeze_param {' '.join(frozen)} --max_epoch 3 --keep_nbest_models 3"
    run = pretrain(f"{args} --init_param {scratch.exp}")
    start = weights(scratch.exp / "finetune")
    assert sum("running_mean" in key for key in part(start, frozen[0], f"{HEAD}.1.")) == 2
    for name in "latest.pth", "valid.acc.ave.pth":
        trained = weights(run.folder, name)
        assert equal(*(part(state, frozen[0], f"{HEAD}.1.") for state in (start, trained)))
        assert not equal(*(part(state, f"{HEAD}.0.") for state in (start, trained)))


def test_only_frozen_modules_drop_no_units_even_after_the_reward_has_sampled(finished):
    layers = "model.decoder.bart.layers"
    args = arguments(finished, finetune_args=f"--freeze_param {layers} {HEAD}.1.bias --losses reward=1")
    model = AACTask.build_model(args).train()
    model(**next(AACTask.build_iter_factory(args, ONE_DEVICE, "train").build_iter(1))[1])
    for name, module in model.named_modules():
        assert module.training != name.startswith(layers), name


@pytest.mark.parametrize(
    ("names", "message"), [("model.decodr", "closest: 'model.decoder'"), ("model", "nothing is left to train")]
)
def test_freezing_an_unknown_part_or_everything_is_refused(finished, names, message):
    with pytest.raises(AacError, match=message):
        AACTask.build_model(arguments(finished, finetune_args=f"--freeze_param {names}"))


def test_freezing_does_not_silently_turn_off_gradient_checkpointing(pretrain, language_model):
    conf = f"pretrained={language_model} projector_size=8 gradient_checkpointing=true"
    args = f"--decoder language_model --decoder_conf {conf} --tokenizer {language_model}"
    with pytest.raises(AacError, match="gradient_checkpointing"):
        pretrain(f"{args} --freeze_param model.decoder.base")


def test_a_frozen_bf16_decoder_stays_bf16_in_espnets_trainer(pretrain, language_model, monkeypatch):
    dtypes, forward = set(), ESPnetAACModel.forward

    def record_dtypes(model, **batch):
        dtypes.update((parameter.requires_grad, parameter.dtype) for parameter in model.parameters())
        return forward(model, **batch)

    monkeypatch.setattr(ESPnetAACModel, "forward", record_dtypes)
    conf = f"pretrained={language_model} projector_size=8 bf16=true"
    pretrain(f"--decoder language_model --decoder_conf {conf} --tokenizer {language_model}")
    assert dtypes == {(False, torch.bfloat16), (True, torch.float32)}
