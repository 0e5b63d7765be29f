import numpy as np
import pytest
from scipy import stats

from espnet2_aac.metrics import statistics
from espnet2_aac.metrics.statistics import average, difference, difference_over_seeds, mean_score

CLIPS, TRIALS, GAIN = 60, 400, 0.3


@pytest.fixture
def few_resamples(monkeypatch):
    """Drawn once, so that thousands of intervals take seconds."""
    draws = next(statistics._draws(CLIPS))
    monkeypatch.setattr(statistics, "_draws", lambda clips: [draws])


def simulate(rng, seeds, luck, paired):
    """Scores of two systems that differ by GAIN. Clips, a system's knack for them, seeds and chance all add noise."""
    hardness, trainings = rng.normal(0, 2, CLIPS), rng.normal(0, paired, (seeds[0], 1))
    return [
        [
            mean_score(scores)
            for scores in gain
            + hardness
            + rng.normal(0, 0.5, CLIPS)
            + (trainings if paired else 0)
            + rng.normal(0, luck, (count, 1))
            + rng.normal(0, 0.7, (count, CLIPS))
        ]
        for gain, count in zip((GAIN, 0), seeds, strict=True)
    ]


def coverage(changes):
    return np.mean([change.low <= GAIN <= change.high for change in changes])


@pytest.mark.slow
@pytest.mark.parametrize("luck", [0, 0.15, 1])
@pytest.mark.parametrize(
    ("seeds", "paired"), [((3, 3), True), ((2, 2), True), ((3, 3), False), ((5, 3), False), ((1, 3), False)]
)
def test_the_interval_covers_the_true_difference_whatever_seeds_do(few_resamples, seeds, paired, luck):
    rng = np.random.default_rng(0)
    changes = [difference_over_seeds(*simulate(rng, seeds, luck, paired), CLIPS, paired) for _ in range(TRIALS)]
    assert 0.925 <= coverage(changes) < 1  # 95 %, less two standard errors of 400 trials
    assert all((change.p_value < 0.05) == (change.low > 0 or change.high < 0) for change in changes)


def test_an_interval_over_clips_alone_misses_the_luck_of_seeds(few_resamples):
    rng = np.random.default_rng(0)
    pairs = [simulate(rng, (3, 3), 0.5, False) for _ in range(100)]
    assert coverage(difference_over_seeds(*pair, CLIPS, False) for pair in pairs) > 0.9
    assert coverage(difference(average(ours), average(theirs), CLIPS) for ours, theirs in pairs) < 0.7


@pytest.mark.parametrize("paired", [True, False])
def test_where_all_clips_agree_it_is_students_or_welchs_test(paired):
    ours, theirs = [0.41, 0.35, 0.39], [0.36, 0.33, 0.35]
    expected = stats.ttest_rel(ours, theirs) if paired else stats.ttest_ind(ours, theirs, equal_var=False)
    sides = ([mean_score([score] * 30) for score in side] for side in (ours, theirs))
    change = difference_over_seeds(*sides, 30, paired)
    assert (change.low, change.high, change.p_value) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )


def test_an_ensemble_varies_less_than_one_model():
    seeds, lone = [mean_score([score] * 30) for score in (0.1, 0.2, 0.3)], [mean_score([0.2] * 30)]
    one, three = (difference_over_seeds(lone, seeds, 30, False, members).high for members in (1, 3))
    assert (one, three) == pytest.approx(stats.t.ppf(0.975, 2) * 0.1 * np.sqrt([1 / 3 + 1, 1 / 3 + 1 / 3]))


def test_equal_systems_do_not_differ():
    seeds = [mean_score(scores) for scores in np.random.default_rng(0).random((3, 30))]
    assert difference_over_seeds(seeds, seeds, 30, True) == statistics.Difference(0, 0, 0, 1)
