"""The examples of `docs/extending.md`, and what happens to a plug-in that breaks its contract."""

import json
import shutil

import pytest
import torch

from espnet2_aac import AacError, Captioner
from espnet2_aac.corpora import Survey
from espnet2_aac.data.datadir import read_mapping
from espnet2_aac.migrations import read_ranked
from espnet2_aac.model_io.load import load_model
from espnet2_aac.recipe.preflight import Preflight
from espnet2_aac.train.folder import read_summary
from test.support import shell, tiny, toy
from test.test_install import pip_install

IDEAS = tiny.ROOT / "examples/ideas"


def test_the_example_decoder_keeps_the_contract(monkeypatch, cli):
    monkeypatch.syspath_prepend(IDEAS)
    assert "keeps the contract" in cli("check-decoder", "gru_decoder:GruDecoder", "heads=2").out


@pytest.mark.slow
def test_the_four_examples_train_decode_and_pack_through_run_sh(work, tmp_path, monkeypatch, cli):
    page = (tiny.ROOT / "docs/extending.md").read_text()
    for path in IDEAS.glob("*.py"):
        assert path.name in page and len(path.read_text().splitlines()) < 40
    monkeypatch.syspath_prepend(site := pip_install(shutil.copytree(IDEAS, tmp_path / "ideas"), tmp_path / "site"))
    cli("check-decoder", "gru", "heads=2")

    options = {key: value for key, value in work.options.items() if value and key not in ("mixup_file", "beats")} | {
        "workdir": work.root,
        "num_threads": 1,
        "nj": 1,
        "stage": 3,
        "stop_stage": 13,
        "tag": "ideas",
        "aac_args": "--decoder gru --augmentations noise "
        "--losses confidence=0.1 --losses_conf confidence.least_entropy=9",
        "inference_args": "--rerank_conf talkative=0.5 --scorers_conf talkative.words_per_second=4",
    }
    shell.run(shell.recipe("synth", **options), PYTHONPATH=f"{site}:{tiny.ROOT}")

    exp = work.root / "exp/ideas"
    epoch = read_summary(exp / "finetune").history[0]
    terms = epoch["train.loss_ce"] + epoch["train.loss_infonce"] + 0.1 * epoch["train.loss_confidence"]
    assert epoch["train.loss_confidence"] > 5 and epoch["train.loss"] == pytest.approx(terms)
    assert "model.decoder.gru.weight_ih_l0" in torch.load(exp / "finetune/latest.pth")
    captioner = Captioner.from_pretrained(exp / "model.zip", allow_import=True)
    for key, nbest in read_ranked(exp / "decode/decode/synth_test/ranked.jsonl").items():
        found = captioner(read_mapping(work.root / "data/synth_test/wav.scp")[key])
        assert [c.text for c in found] == [h.text for h in nbest.hypotheses]
        for h in nbest.hypotheses:
            assert h.scores["talkative"] == pytest.approx(-abs(len(h.text.split()) - 4 * found[0].end) / 10, abs=1e-3)
            assert h.score == pytest.approx(0.3 * h.log_prob + 0.7 * h.similarity + 0.5 * h.scores["talkative"])
    assert "talkative" in (exp / "decode/decode/synth_test/report.html").read_text()


@pytest.mark.parametrize(("feats_type", "place"), [("raw", "wave"), ("dumped", "tokens")])
def test_an_augmentation_acts_at_the_first_place_that_the_run_has(work, monkeypatch, feats_type, place):
    monkeypatch.syspath_prepend(IDEAS)
    from noise import Noise

    seen = []
    for name in "wave", "tokens":
        real = getattr(Noise, name)
        monkeypatch.setattr(Noise, name, lambda *given, name=name, real=real: (seen.append(name), real(*given))[1])
    work.run(
        "pretrain", "pretrain", tag="n", feats_type=feats_type, aac_args="--augmentations noise:Noise --max_epoch 1"
    )
    assert seen == [place] * 12


def test_a_loss_terms_parameters_are_trained_and_handed_to_the_next_phase(work):
    options = {"tag": "own", "aac_args": "--losses test.support.toy:Pull", "finetune_args": "--optim_conf lr=1e-9"}
    work.run(last="finetune", **options)
    assert load_model(work.root / "exp/own", allow_import=True).objective.keys() == {"loss_pull.value"}
    first, second = (
        torch.load(work.root / f"exp/own/{phase}/valid.acc.best.pth")["objective.loss_pull.value"].item()
        for phase in ("pretrain", "finetune")
    )
    assert first > 0.01 and second == pytest.approx(first, abs=1e-6)


def test_other_weights_call_no_scorer_again(work):
    toy.CALLS.clear()
    assert work.run(last="rerank", inference_args="--rerank_conf decoder=0.6 consensus=0.2") == ["rerank"]
    assert toy.CALLS == []


def test_a_frozen_encoder_with_random_weights_is_warned_of_and_stated(work, caplog):
    options = {"tag": "random", "aac_args": "--encoder test.support.toy:FrameEncoder --model_conf downsample_stride=3"}
    work.run(**options)
    assert "FrameEncoder' has parameters that are drawn at random, and it is frozen" in caplog.text
    assert "encoder is untrained" in json.dumps(work.output("score", **options).read()["system"])
    caplog.clear()
    thawed = {"tag": "thawed", "feats_type": "raw", "aac_args": options["aac_args"] + " --freeze_encoder false"}
    work.run(last="check_model", **thawed)
    assert "drawn at random" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"aac_args": "--decoder test.support.toy:Pull"}, "must be a subclass of espnet2_aac.Decoder"),
        ({"aac_args": "--losses confidnce=1"}, "unknown loss term 'confidnce'"),
        ({"aac_args": "--augmentations test.support.toy:Pull"}, "needs one of the methods"),
        ({"aac_args": "--augmentations test.support.toy:Louder"}, "acts on the wave.*--feats_type raw"),
        ({"inference_args": "--rerank_conf decodr=1"}, r"unknown scorer 'decodr'.*closest: 'decoder'"),
        ({"inference_args": "--scorers_conf mine.a=1"}, "'mine' has no weight"),
    ],
)
def test_a_mistake_is_found_in_stage_1(work, changes, message):
    with pytest.raises(AacError, match=message):
        Preflight(work.experiment(tag="new", **changes), Survey(), None).run()


def test_a_scorer_that_gives_too_few_numbers_is_named(work):
    with pytest.raises(AacError, match="TooFew' must give one finite number for each"):
        work.run(inference_args="--rerank_conf test.support.toy:TooFew=1")
