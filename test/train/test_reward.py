from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from espnet2_aac.decode.hypothesis import TokenSequence
from espnet2_aac.errors import AacError
from espnet2_aac.metrics.cider import CiderD
from espnet2_aac.model.losses import Forward
from espnet2_aac.model_io.load import load_model
from espnet2_aac.reports.compare import compare
from espnet2_aac.train import trainer
from espnet2_aac.train.folder import read_summary
from espnet2_aac.train.objective import Corpus, Objective
from espnet2_aac.train.reward import Reward, RewardConf, RewardScorer
from test.support import tiny
from test.support.work import snapshot
from test.train.test_training import equal, weights

REFERENCES = [["a dog barks", "a dog barks in the rain"], ["a bell rings"], ["wind blows hard"]]
VECTORS = {"a dog barks": [2, 0], "a dog barks in the rain": [0, 3], "a bell rings": [3, 4], "zzz": [-1, 0]}
CORPUS = Corpus(REFERENCES, None, "cpu", lambda _: lambda texts: np.array([VECTORS[t] for t in texts]), VECTORS)


@pytest.fixture
def rewarded(tmp_path):
    (path := tmp_path / "reward.yaml").write_text(
        "max_epoch: 2\noptim_conf: {lr: 0.01}\nlosses: {cross_entropy: 0.02, info_nce: 0.2}\n"
        "losses_conf: {reward: {similarity: 0.5, stock_phrases: 0.1, max_length: 12}}\n"
    )
    return {"reward_config": str(path), "inference_tag": ""}


def test_the_reward_is_the_weighted_sum_of_its_parts(detector):
    score = RewardScorer(RewardConf(cider_d=2, similarity=3, fluency=5), CORPUS)
    first, second = score([["a dog barks", "zzz"], ["a bell rings"]], [np.ones(2) / 2, np.ones(1)], REFERENCES[:2])
    [cider] = CiderD(REFERENCES, count_end=True).scores(["a dog barks"], REFERENCES[0])
    assert cider > 0 and first == pytest.approx([2 * cider + 3 * 0.5 + 5, 3 * -0.5])
    assert second == pytest.approx([2 * 10 + 3 + 5])


def test_a_phrase_costs_as_much_as_other_clips_samples_use_it_more_than_references_do():
    texts = [["in the rain", "a bell rings"], ["in the rain", "in the sun"], ["in the rain"]]
    shares = [np.array([0.8, 0.2]), np.array([0.4, 0.6]), np.ones(1)]
    plain, penalised = (RewardScorer(RewardConf(stock_phrases=w), CORPUS)(texts, shares, REFERENCES) for w in (0, 2))
    excess = [(0.4 + 1) / 2 - 0.25, 0, (0.8 + 1) / 2 - 0.25, 0, (0.8 + 0.4) / 2 - 0.25]
    assert np.concatenate(plain) - np.concatenate(penalised) == pytest.approx(2 * np.array(excess))


def test_the_gradient_is_that_of_the_expected_reward():
    """Samples in exactly the policy's proportions, and the expectation differentiated directly."""
    model, sequences, rewards = tiny.caption_model(sharpness=1), [(3, 2), (4, 2), (5, 2)], np.array([1.0, 0.0, 4.0])
    encoded = model.encode(torch.randn(1, 20, 8), torch.tensor([20]))
    logits, targets = model.decoder.teacher_force(
        encoded.memory[[0] * 3], encoded.lengths[[0] * 3], torch.tensor(sequences), torch.tensor([2] * 3)
    )
    policy = (logits / 0.7).log_softmax(1)[range(6), targets].view(3, 2).sum(1).softmax(0)
    expected = policy @ torch.tensor(rewards).float()

    term = Reward()
    term._tokenizer, term._score = SimpleNamespace(decode=str), lambda *_: [rewards]
    term._sample = lambda *_: [[TokenSequence(s, 0, 5 * p) for s, p in zip(sequences, policy.tolist(), strict=True)]]
    loss = term(Forward(model, encoded, *[None] * 5))
    assert loss.item() == pytest.approx(-expected.item())
    for parameter in model.decoder.output_bias, model.downsample.weight:
        found, wanted = (torch.autograd.grad(x, parameter, retain_graph=True)[0] for x in (loss, -expected / 2))
        assert wanted.abs().max() > 0
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4 * wanted.abs().max())


def test_the_trainer_adds_the_reward_to_the_loss(pretrain):
    run = pretrain("--losses reward=2 --losses_conf reward.similarity=1 reward.samples=2 reward.max_length=6")
    [epoch] = read_summary(run.folder).history
    terms = 2 * epoch["train.loss_reward"] + epoch["train.loss_ce"] + epoch["train.loss_infonce"]
    assert epoch["train.loss"] == pytest.approx(terms) and epoch["valid.loss_reward"] != 0


@pytest.mark.slow
def test_a_reward_phase_is_added_to_a_finished_tag_and_resumes_in_a_new_one(work, rewarded, monkeypatch):
    work.run("decode", inference_tag="")
    decoded, rewarded_decoded = (work.experiment(**o).decode_dir("") for o in ({"inference_tag": ""}, rewarded))
    kept = work.exp / "pretrain", work.exp / "finetune", decoded
    before = list(map(snapshot, kept))
    assert work.run(**rewarded) == ["reward", "decode", "rerank", "score"]
    assert list(map(snapshot, kept)) == before
    assert work.run(**rewarded) == work.run(inference_tag="") == []
    assert [phase.name for phase in load_model(work.exp, True).card.history] == ["pretrain", "finetune", "reward"]
    epoch = read_summary(work.exp / "reward").history[0]
    terms = epoch["train.loss_reward"] + 0.02 * epoch["train.loss_ce"] + 0.2 * epoch["train.loss_infonce"]
    assert epoch["train.loss"] == pytest.approx(terms) and epoch["valid.loss_reward"] != 0

    [table] = compare([decoded, rewarded_decoded])
    assert len(table.rows) == 2 and table.rows[1].scores["cider_d"].difference is not None
    assert 0 < sum(len(row.settings) for row in table.rows) < 10

    real_open, options = trainer.atomic_open, rewarded | {"tag": "again", "finetune_tag": "tiny"}

    def die(path):
        if path.name == "1epoch.pth":
            raise KeyboardInterrupt
        return real_open(path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "atomic_open", die)
        work.run(last="reward", **options)
    assert work.run(last="reward", **options) == ["reward"]
    assert not (work.root / "exp/again/finetune").exists()
    assert equal(weights(work.root / "exp/again/reward", "latest.pth"), weights(work.exp / "reward", "latest.pth"))
    with pytest.raises(AacError, match="samples is a new key.*--finetune_tag tiny"):
        work.run(last="reward", **rewarded, reward_args="--losses_conf reward.samples=3")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--losses_conf reward.samples=1", "samples must be"),
        ("--losses_conf reward.cidr_d=1", "unknown key 'cidr_d'"),
        ("--losses_conf reward.cider_d=0 reward.similarity=0", "must be above 0"),
        ("--decoder_conf layers=3", "describes the model"),
    ],
)
def test_bad_settings_are_refused(finished, rewarded, args, message):
    with pytest.raises(AacError, match=message):
        Objective(finished.experiment(**rewarded, reward_args=args).reward)


class LinearEmbedder(torch.nn.Linear):
    @torch.no_grad()
    def __call__(self, texts):
        return super().__call__(torch.ones(len(texts), 2)).numpy()


@pytest.mark.parametrize("part", ["fluency", "similarity"])
def test_mixed_precision_does_not_reach_the_models_that_give_the_reward(part, detector):
    model, embedder = tiny.caption_model(), LinearEmbedder(2, 2)
    tokenizer = SimpleNamespace(decode=lambda tokens: "zzz" if tokens[0] % 2 else "a bell rings")
    term = Reward(cider_d=0, max_length=6, **{part: 1})
    term.prepare(Corpus(REFERENCES, tokenizer, "cpu", lambda _: embedder, VECTORS))
    forward, values = Forward(model, model.encode(torch.randn(2, 20, 8), torch.tensor([20, 20])), *[None] * 5), []
    for use_amp in True, False:
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=use_amp):
            values.append(term(replace(forward, references=REFERENCES[:2])).item())
    assert values[0] == values[1] != 0
