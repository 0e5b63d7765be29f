import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from espnet2_aac.data.datadir import Clip
from espnet2_aac.errors import AacError
from espnet2_aac.mixup.directory import Mixup, read_published
from espnet2_aac.mixup.pairs import Pairs, mix_waves


def ratio_and_offset(lengths, levels, seed):
    """Mixes a constant with an alternating wave, whose amplitudes can be read off the sum."""
    (short, long), rng = sorted(lengths), np.random.default_rng(seed)
    waves = [np.full(long, levels[0], np.float32), levels[1] * np.resize(np.float32([1, -1]), short)]
    mixed = mix_waves(*(waves if lengths[0] > lengths[1] else waves[::-1]), rng).astype(float)
    assert len(mixed) == long and np.abs(mixed).max() <= 1
    constant, alternating = (mixed.max() + mixed.min()) / 2, (mixed.max() - mixed.min()) / 2
    return 20 * np.log10(alternating / constant), int(mixed.argmax())


@given(st.tuples(st.integers(2, 300), st.integers(2, 300)), st.tuples(*[st.floats(1e-4, 1)] * 2), st.integers(0, 999))
def test_the_ratio_is_within_5_db_whichever_clip_is_first_and_the_sum_never_clips(lengths, levels, seed):
    assert abs(ratio_and_offset(lengths, levels, seed)[0]) <= 5.001


def test_ratios_and_offsets_cover_their_ranges_evenly():
    ratios, offsets = zip(*(ratio_and_offset((14, 10), (0.1, 0.5), seed) for seed in range(1000)), strict=True)
    assert np.percentile(ratios, [0, 25, 50, 75, 100]) == pytest.approx([-5, -2.5, 0, 2.5, 5], abs=0.4)
    assert set(offsets) == {0, 1, 2, 3, 4}


@pytest.mark.parametrize("silence", [5, 20])
def test_silence_leaves_the_other_clip_as_it_is(silence):
    mixed = mix_waves(np.zeros(silence, np.float32), np.full(10, 0.5, np.float32), np.random.default_rng(0))
    assert mixed[mixed != 0].tolist() == [0.5] * 10


def clips(*counts):
    return [Clip(f"c{i}", Path(), f"{i}.wav", tuple(f"sound {i} {j}" for j in range(n))) for i, n in enumerate(counts)]


def test_every_pair_of_two_clips_comes_once_in_a_seeded_order():
    pairs = Pairs(clips(1, 2, 3), seed=0)
    assert pairs.total == 1 * 2 + 1 * 3 + 2 * 3 == len({frozenset(pair.captions) for pair in pairs}) == len(list(pairs))
    assert all(len(set(pair.clips)) == 2 for pair in pairs)
    assert list(itertools.islice(Pairs(clips(1, 2, 3)[::-1], seed=0), 4)) == list(pairs)[:4]
    assert list(Pairs(clips(1, 2, 3), seed=1)) != list(pairs)


def test_published_mixups_join_by_name_and_only_training_clips_are_mixed(tmp_path):
    entries = [
        {"selected_pair": [7, 7], "audio_files": ["1.wav", "0.wav"], "chatgpt_mixups": ["\n\nRain, and\nwind.", ""]},
        {"selected_pair": [0, 1], "audio_files": ["0.wav", "held out.wav"], "chatgpt_mixups": ["A dog"]},
    ]
    (path := tmp_path / "m.json").write_text(json.dumps({"dataset": entries}))
    mixups, left_out = read_published(path, clips(1, 1))
    assert mixups == [Mixup("mix-000000", "rain and wind", ("c1", "c0"))]
    assert left_out == {"name a clip outside the training set": 1, "are empty or over 80 words": 1}
    path.write_text(json.dumps({"dataset": [{"audio_files": ["0.wav"]}]}))
    with pytest.raises(AacError, match=r"m\.json: entry 0 needs two"):
        read_published(path, clips(1, 1))
