from dataclasses import replace

from espnet2_aac.config.inference import InferenceConfig
from espnet2_aac.model_io.card import read_card
from espnet2_aac.reports.results import score_summary
from espnet2_aac.reports.statement import describe_model
from espnet2_aac.reports.stored import read_runs
from test.support.tiny import ROOT


def test_users_text_in_a_summary_is_not_read_as_markdown(runs):
    (run,) = read_runs([runs.add("a")])
    run.scores["system"] |= {"method": "beam", "oracle_cider_d": None, "tuning": None, "without_fluent_candidate": 0}
    run.scores["system"]["cautions"] = ["_a_ $b$ ~~c~~ &amp; my_set\n# d"]
    assert score_summary(run.folder, run.scores, False).endswith(r"\_a\_ \$b\$ \~\~c\~\~ \&amp; my_set # d")


def test_a_phase_that_stopped_early_keeps_the_warm_up_of_its_plan():
    card = read_card(min((ROOT / "test/samples/v2").rglob("model.json")).parent)  # its warm-up is 1 update
    for planned, is_shortened in (None, True), (100, False):
        history = (replace(card.history[0], updates=1, planned_updates=planned),)
        sentences = describe_model(replace(card, history=history), InferenceConfig(), True)
        assert any("warm-up takes" in sentence for sentence in sentences) == is_shortened
