import numpy as np
import pytest

from espnet2_aac.audio.clips import read_audio
from espnet2_aac.cache.keys import digest
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.corpora import scenes
from espnet2_aac.corpora.scenes import SINGLE, Scene, Sound, write_scenes
from espnet2_aac.data.datadir import read_data_dir

PHRASES = {"hum": ("a hum",)}


def render(folder, level, settings=1):
    """`level` stands for what a decoder gives, which the stamp does not hold."""
    write_scenes(folder, lambda _: [Scene(SINGLE, (Sound("hum", np.full(8000, level)),))], PHRASES, 16000, settings)
    (clip,) = read_data_dir(folder)
    assert clip.path.is_relative_to(folder)
    return read_audio(clip.path, 16000)[0]


@pytest.mark.parametrize("of_first_release", [False, True])
def test_moved_scenes_keep_their_samples_until_their_settings_change(tmp_path, of_first_release):
    assert render(folder := tmp_path / "a b" / "set", 0.5) == 0.5
    if of_first_release:
        Stamp(folder, "scenes", digest(1, PHRASES, scenes._TEMPLATES, 16000, folder.resolve())).write()
    folder = folder.parent.rename(tmp_path / "moved") / "set"
    assert render(folder, 0.25) == 0.5
    assert render(folder, 0.25, settings=2) == 0.25
