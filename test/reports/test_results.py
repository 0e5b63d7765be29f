from espnet2_aac.reports.results import score_summary
from espnet2_aac.reports.stored import read_runs


def test_users_text_in_a_summary_is_not_read_as_markdown(runs):
    (run,) = read_runs([runs.add("a")])
    run.scores["system"] |= {"method": "beam", "oracle_cider_d": None, "tuning": None, "without_fluent_candidate": 0}
    run.scores["system"]["cautions"] = ["_a_ $b$ ~~c~~ &amp; my_set\n# d"]
    assert score_summary(run.folder, run.scores, False).endswith(r"\_a\_ \$b\$ \~\~c\~\~ \&amp; my_set # d")
