from types import SimpleNamespace

import numpy as np
import pytest
import torch

from espnet2_aac.errors import AacError
from espnet2_aac.model_io.load import load_model
from espnet2_aac.tasks.aac import AACTask, Arguments
from espnet2_aac.train import trainer
from espnet2_aac.train.folder import read_summary
from espnet2_aac.train.objective import ESPnetAACModel
from espnet2_aac.train.progress import ProgressTracker
from test.support.ranks import TwoCpus

ONE_DEVICE = SimpleNamespace(distributed=False, dist_rank=None)


def arguments(work, stage="finetune", **changes):
    run = work.output(stage, **changes).run
    return Arguments(run=run, ngpu=0, **run.config.to_conf())


def weights(folder, name="valid.acc.best.pth"):
    return torch.load(folder / name)


def equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def epoch_of(loader, epoch):
    batches = list(loader.build_iter(epoch))
    items = {key: {name: batch[name][i] for name in batch} for keys, batch in batches for i, key in enumerate(keys)}
    return {frozenset(keys) for keys, _ in batches}, items


def test_batches_and_drawn_captions_differ_between_epochs_but_not_between_runs(finished):
    loader = AACTask.build_iter_factory(arguments(finished), ONE_DEVICE, "train")
    (batches, first), (other_batches, second), (same_batches, again) = (epoch_of(loader, epoch) for epoch in (1, 2, 1))
    workspace = finished.experiment().workspace
    tokenizer, vectors = workspace.tokenizer.load(), workspace.embeddings(["synth_train"]).vectors()
    captions = [
        {key: tokenizer.decode(item["text"].tolist()) for key, item in items.items()}
        for items in (first, second, again)
    ]
    assert batches == same_batches and len(batches & other_batches) <= 1
    assert captions[0] == captions[2] and sum(captions[0][key] != captions[1][key] for key in first) > len(first) / 2
    for example in loader.examples:
        assert captions[0][example.id] in example.captions
        np.testing.assert_array_equal(first[example.id]["embedding"], vectors[captions[0][example.id]])


def test_the_learning_rate_ends_at_zero_and_fine_tuning_starts_from_the_best_epoch(finished):
    for stage in "pretrain", "finetune":
        groups = torch.load(finished.exp / stage / "checkpoint.pth")["optimizers"][0]["param_groups"]
        assert [(group["lr"], group["weight_decay"]) for group in groups] == [(0, 1e-3), (0, 0)]
    summary = read_summary(finished.exp / "pretrain")
    assert summary.best_epoch == 1 + np.argmax([epoch["valid.acc"] for epoch in summary.history])
    start = AACTask.build_model(arguments(finished)).state_dict()
    assert equal(start, weights(finished.exp / "pretrain", f"{summary.best_epoch}epoch.pth"))


def test_validation_accuracy_is_that_of_all_tokens_of_all_captions(finished):
    trained, right = load_model(finished.exp, allow_import=True), []
    for example in AACTask.build_iter_factory(arguments(finished), ONE_DEVICE, "valid").examples:
        features = torch.from_numpy(example.read(None)["speech"])[None]
        encoded = trained.model.encode(features, torch.tensor([features.size(1)]))
        for text in (torch.tensor([trained.tokenizer.encode(caption)]) for caption in example.captions):
            logits, targets = trained.model.decoder.teacher_force(
                encoded.memory, encoded.lengths, text, torch.tensor([text.size(1)])
            )
            right += (logits.argmax(1) == targets).tolist()
    assert max(epoch["valid.acc"] for epoch in read_summary(finished.exp / "finetune").history) == pytest.approx(
        np.mean(right)
    )


@pytest.mark.parametrize("name", ["checkpoint.pth", "3epoch.pth", pytest.param("2epoch.pth", marks=pytest.mark.slow)])
def test_a_run_that_dies_while_saving_resumes_to_the_same_weights(work, monkeypatch, name):
    real_open, saves = trainer.atomic_open, []

    def die_in_the_middle(path):
        saves.append(path.name)
        if path.name == name and saves.count("checkpoint.pth") >= 2:
            path.with_name(f".{path.name}.part").write_bytes(b"half")
            raise KeyboardInterrupt
        return real_open(path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "atomic_open", die_in_the_middle)
        work.run("finetune", "finetune", tag="again", pretrain_tag="tiny")
    assert work.run("finetune", "finetune", tag="again", pretrain_tag="tiny") == ["finetune"]
    for file in "valid.acc.best.pth", "latest.pth":
        assert equal(weights(work.root / "exp/again/finetune", file), weights(work.exp / "finetune", file))


def test_raw_features_mix_afresh_keep_a_frozen_encoder_out_and_can_unfreeze_it(work):
    options = {"tag": "raw", "feats_type": "raw", "aac_args": "--max_epoch 1 --use_tensorboard false"}
    options["finetune_args"] = "--freeze_encoder false --max_epoch 1 --epoch_clips 8"
    assert work.run(**options) == ["check_model", "pretrain", "finetune", "decode", "rerank", "score"]
    loader = AACTask.build_iter_factory(arguments(work, "pretrain", **options), ONE_DEVICE, "train")
    (_, first), (_, second) = epoch_of(loader, 1), epoch_of(loader, 2)
    assert len(loader.examples) == 12
    for example in loader.examples:
        sources = sorted((example.source.read(), example.mixed_with.read()), key=len)
        mixes = [epoch[example.id]["speech"][: len(sources[1])].numpy() for epoch in (first, second)]
        sounds = sources[1] != 0
        added = [mix - sources[1] * np.median(mix[sounds] / sources[1][sounds]) for mix in mixes]
        assert not np.allclose(*mixes, atol=1e-3) and all(np.abs(wave).max() > 1e-2 for wave in added)

    frozen = AACTask.build_model(arguments(work, "pretrain", **options)).train()
    assert frozen.augmenter.functions["spectrogram"] and not frozen._encoders[0].training
    assert not [key for key in weights(work.root / "exp/raw/pretrain") if key.startswith("encoder.")]
    before, after = (load_model(work.root / "exp/raw" / stage, True) for stage in ("pretrain", "finetune"))
    assert before.card.encoder.digest == work.experiment().workspace.encoder.card.digest != after.card.encoder.digest


def test_the_logged_loss_is_the_sum_of_its_terms_whatever_the_accumulation(pretrain):
    [epoch] = read_summary(pretrain("--accum_grad 3").folder).history
    assert epoch["train.loss"] == pytest.approx(epoch["train.loss_ce"] + epoch["train.loss_infonce"])


def test_augmentation_acts_in_training_only(finished):
    args = arguments(finished)
    model, (_, batch) = (
        AACTask.build_model(args),
        next(AACTask.build_iter_factory(args, ONE_DEVICE, "train").build_iter(1)),
    )
    assert torch.equal(model.eval().collect_feats(**batch)["feats"], batch["speech"])
    assert (model.train().collect_feats(**batch)["feats"] != batch["speech"]).any()


def test_a_loss_that_is_not_finite_stops_training_with_the_clips(work, monkeypatch):
    monkeypatch.setattr(ESPnetAACModel, "_features", lambda _, speech, lengths: (speech * np.nan, lengths))
    with pytest.raises(AacError, match="the loss is nan on the clips 'mix-"):
        work.run(last="pretrain", tag="nan")
    assert read_summary(work.root / "exp/nan/pretrain") is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--decoder_conf heads=4", r"decoder_conf.heads: 2 \(the config: 4\)"),
        ("--model_conf width=32", "model_conf.width: 16"),
        ("--encoder_conf layer=2", "another encoder"),
    ],
)
def test_a_starting_model_that_does_not_fit_is_refused(scratch, change, message):
    with pytest.raises(AacError, match=message):
        scratch.run(last="finetune", tag="other", pretrained_model=str(scratch.exp / "model.zip"), aac_args=change)


@pytest.mark.parametrize("part", ["decoder", "model.postencoder:postencoder", "::embedding_head,downsample"])
def test_init_param_loads_the_named_parts_and_no_others(finished, part):
    changes = {"tag": "parts", "aac_args": f"--init_param '{finished.exp / 'model.zip'}:{part}'"}
    built, fresh = (AACTask.build_model(arguments(finished, "pretrain", **c)).state_dict() for c in (changes, {}))
    loaded = {"d": ("decoder",), "m": ("postencoder",), ":": ("decoder", "postencoder", "memory_positions")}[part[0]]
    trained = weights(finished.exp / "finetune")
    assert equal(built, {key: (trained if key.split(".")[1] in loaded else fresh)[key] for key in fresh})
    assert finished.experiment(**changes).finetune.init_param == []


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("decodr", "", r"has no part 'model.decodr' \(closest: 'model.decoder'\)"),
        ("encoder", "", "a frozen encoder is no part"),
        ("decoder::decoder.nothing", "", "is no part of 'model.decoder'"),
        ("decoder", "--decoder_conf layers=2", "missing: 'model.decoder.bart.layers.1"),
        ("decoder", "--decoder_conf ffn_size=8", "of another shape"),
        ("decoder", "--decoder_conf heads=4", r"heads: 2 \(the config: 4\)"),
        ("decoder:postencoder", "", "unexpected"),
    ],
)
def test_init_param_is_strict(finished, part, change, message):
    args = arguments(finished, "pretrain", tag="parts", aac_args=f"--init_param '{finished.exp}:{part}' {change}")
    with pytest.raises(AacError, match=message):
        AACTask.build_model(args)


@pytest.mark.slow
def test_two_ranks_started_as_for_two_gpus_give_the_updates_of_one_device(work, monkeypatch):
    still = "--postencoder_conf dropout=0 --decoder_conf dropout=0 --specaug false --max_epoch 1"
    options = {"aac_args": still, "finetune_args": "--max_epoch 1 --accum_grad 2 --optim sgd --optim_conf lr=0.5"}
    work.run(last="finetune", tag="one", **options)
    (training := work.output("finetune", tag="two", pretrain_tag="one", **options)).begin()
    for name, value in ("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1"):
        monkeypatch.setenv(name, value)
    with training.stamp.rewriting():  # as the recipe's job does
        TwoCpus.train(training.run, ngpu=2, dist_backend="gloo")

    start, one, two = (weights(work.root / "exp" / path) for path in ("one/pretrain", "one/finetune", "two/finetune"))
    parameters = [key for key in one if "running_" not in key and "num_batches" not in key]
    assert max((one[key] - start[key]).abs().max() for key in parameters) > 0.01
    for key in parameters:
        torch.testing.assert_close(two[key], one[key], atol=1e-5, rtol=0)
    assert load_model(training.folder, True).card.history[-1].devices == 2
    assert work.run(tag="two", pretrain_tag="one", **options) == ["check_model", "decode", "rerank", "score"]


def test_ranks_draw_different_dropout_masks(monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "train_one_epoch", classmethod(lambda *_, **__: False))
    seeds = set()
    for rank in 0, 1:
        trainer.AACTrainer.train_one_epoch(
            reporter=SimpleNamespace(get_epoch=lambda: 1),
            distributed_option=SimpleNamespace(dist_rank=rank),
            options=SimpleNamespace(seed=0, tracker=ProgressTracker(1, 1, None)),
            iterator=[],
        )
        seeds.add(torch.initial_seed())
    assert len(seeds) == 2
