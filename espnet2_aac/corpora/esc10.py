"""Downloads and prepares ESC-10 (Piczak, 2015): 400 recordings of about 5 s, in ten classes and five folds.

Whole recordings are arranged into scenes, whose captions are made by rule from ESC-10's labels.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import soxr

from espnet2_aac.audio.clips import read_audio
from espnet2_aac.corpora import Survey, scenes
from espnet2_aac.corpora.scenes import AT_ONCE, IN_A_ROW, SINGLE, Scene, Sound, write_scenes
from espnet2_aac.data.audio_files import audio_files
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained.download import Remote, download_and_unpack, remote_size

# GitHub's archives of a commit are not the same bytes every time, so the commit stands in for a checksum.
REMOTE = Remote("https://github.com/karolpiczak/ESC-10/archive/553c8f1743.zip", None)

_RATE = 32000
_RECORDINGS = 400
# Each set's folds, and how many scenes of each kind a recording begins.
SETS = {"esc10_train": ("123", 2), "esc10_valid": ("4", 1), "esc10_test": ("5", 1)}
_PHRASES = {  # in the order of ESC-10's folders
    "dog": ("a dog barks", "a dog is barking"),
    "rain": ("steady rain falls", "the rain is falling"),
    "waves": ("sea waves crash", "the waves are breaking"),
    "baby": ("a baby cries", "a baby is crying"),
    "clock": ("a clock ticks", "a clock is ticking"),
    "sneeze": ("a sneeze is heard", "someone lets out a sneeze"),
    "helicopter": ("a helicopter flies", "a helicopter is hovering"),
    "chainsaw": ("a chainsaw runs", "a chainsaw is cutting"),
    "rooster": ("a rooster crows", "a rooster is crowing"),
    "fire": ("a fire crackles", "a fire is burning"),
}


def download_esc10(root: Path, remote: Remote = REMOTE) -> None:
    """Download and unpack the corpus as `root`, unless it is there."""
    download_and_unpack(remote, root.with_suffix(".zip"), root)


def survey_esc10(root: Path, downloading: bool) -> Survey:
    """Check the copy of ESC-10 in `root` or, if it is still to be downloaded, ask how large it is."""
    survey = Survey(sets={name: (240 * len(folds) * rounds, 6.7) for name, (folds, rounds) in SETS.items()})
    try:
        if downloading and not root.is_dir():
            survey.download_bytes = 2 * remote_size(REMOTE.url)
        else:
            _recordings(root)
    except AacError as error:
        survey.problems.append(f"{error}. Clone https://github.com/karolpiczak/ESC-10 and set ESC10 to its folder")
    return survey


def prepare_esc10(root: Path, data_root: Path) -> dict[str, int]:
    """Write data directories of scenes from the copy in `root`: folds 1 to 3 train, 4 validates and 5 tests.

    Returns:
        The number of clips in each directory.

    Raises:
        AacError: if `root` does not hold ESC-10's 400 recordings.
    """
    recordings, counts = _recordings(root), {}
    for name, (folds, rounds) in SETS.items():
        in_folds = [(noun, path) for noun, path in recordings if path.name[0] in folds]
        make_scenes = partial(_scenes, in_folds, rounds, name == "esc10_train")
        counts[name] = write_scenes(data_root / name, make_scenes, scene_inputs(root, name))
    return counts


def scene_inputs(root: Path, name: str) -> tuple[object, ...]:
    """Return the values that decide the set `name`, for its stamp. `root` holds the corpus."""
    folds, rounds = SETS[name]
    files = [(noun, path.name, path.stat().st_size) for noun, path in _recordings(root) if path.name[0] in folds]
    return scenes.scene_inputs((rounds, files), _PHRASES, _RATE)


def _recordings(root: Path) -> list[tuple[str, Path]]:
    """List the noun and the path of each recording below `root`, and refuse a copy that is not whole."""
    nouns = list(_PHRASES)
    found = [
        (nouns[int(match[1]) - 1], path)
        for path in audio_files(root)
        if (match := re.match(r"(00[1-9]|010) - ", path.parent.name)) and re.match(r"[1-5]-", path.name)
    ]
    if len(found) != _RECORDINGS:
        raise AacError(f"{root}: {len(found)} recordings in folders like '001 - Dog bark', not {_RECORDINGS}")
    return found


def _scenes(
    recordings: Sequence[tuple[str, Path]], rounds: int, vary: bool, rng: np.random.Generator
) -> Iterator[Scene]:
    """Yield `rounds` scenes of each kind for each recording. A second sound is drawn from another class."""
    sounds = [Sound(noun, read_audio(path, _RATE), path.name) for noun, path in recordings]
    for _ in range(rounds):
        for kind in SINGLE, IN_A_ROW, AT_ONCE:
            for first in sounds:
                others = [sound for sound in sounds if sound.noun != first.noun]
                chosen = (first,) if kind == SINGLE else (first, others[rng.integers(len(others))])
                yield Scene(kind, tuple(_varied(sound, rng) if vary else sound for sound in chosen))


def _varied(sound: Sound, rng: np.random.Generator) -> Sound:
    """Change a sound's speed and level at random, since a model soon learns 240 recordings by heart."""
    wave = soxr.resample(sound.wave, _RATE * rng.uniform(0.85, 1.15), _RATE)
    return Sound(sound.noun, wave * np.float32(10 ** (rng.uniform(-12, 3) / 20)), sound.source)
