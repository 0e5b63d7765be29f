import numpy as np

from espnet2_aac.audio.clips import read_audio
from espnet2_aac.corpora import scenes
from espnet2_aac.corpora.scenes import SINGLE, Scene, Sound, write_scenes
from espnet2_aac.data.datadir import read_data_dir

PHRASES = {"hum": ("a hum",)}


def render(folder, level, settings=1):
    """`level` stands for what a decoder gives, which the stamp does not hold."""
    inputs = scenes.scene_inputs(settings, PHRASES, 16000)
    write_scenes(folder, lambda _: [Scene(SINGLE, (Sound("hum", np.full(8000, level)),))], inputs)
    (clip,) = read_data_dir(folder)
    assert clip.path.is_relative_to(folder)
    return read_audio(clip.path, 16000)[0]


def test_moved_scenes_keep_their_samples_until_their_settings_change(tmp_path):
    assert render(folder := tmp_path / "a b" / "set", 0.5) == 0.5
    folder = folder.parent.rename(tmp_path / "moved") / "set"
    assert render(folder, 0.25) == 0.5
    assert render(folder, 0.25, settings=2) == 0.25
