"""Scenes of known sounds with captions made by rule, which the synthetic and ESC-10 corpora share."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from espnet2_aac.audio.clips import Wave, write_audio
from espnet2_aac.cache.keys import digest
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.data.datadir import Clip, read_mapping, write_data_dir, write_table
from espnet2_aac.mixup.audio import mix_waves
from espnet2_aac.progress import progress

SINGLE, IN_A_ROW, AT_ONCE = "single", "in_a_row", "at_once"

_CAPTIONS = 5
_TEMPLATES = {
    SINGLE: ("{0}", "{0} nearby", "{0} for a while"),
    IN_A_ROW: ("{0} and then {1}", "{0} before {1}", "first {0} then {1}"),
    AT_ONCE: ("{0} while {1}", "{1} while {0}", "{0} as {1}", "{1} as {0}"),
}


@dataclass(frozen=True)
class Sound:
    noun: str  # every caption names the sound by it
    wave: Wave
    source: str = ""  # the recording's name


@dataclass(frozen=True)
class Scene:
    kind: str
    sounds: tuple[Sound, ...]


def write_scenes(
    folder: Path,
    make_scenes: Callable[[np.random.Generator], Iterable[Scene]],
    phrases: Mapping[str, Sequence[str]],
    sample_rate: int,
    settings: object,
) -> int:
    """Render a data directory unless it is current, and return its number of clips.

    Beside the usual tables it gets `sounds`, with each clip's kind and nouns, for the F1 of named sounds.
    """
    inputs = settings, phrases, _TEMPLATES, sample_rate
    stamp = Stamp(folder, "scenes", digest(*inputs), ("wav.scp", "captions", "sounds", "audio"))
    # The first release also hashed the folder's place. Its scenes are kept: its decoder gave other last bits.
    if any(replace(stamp, value=digest(*inputs, place)).is_current() for place in _places(folder)):
        stamp.write()
    if stamp.is_current():  # but perhaps moved
        keys = read_mapping(folder / "sounds")
        write_table(folder / "wav.scp", ((key, (folder / "audio" / f"{key}.flac").absolute()) for key in keys))
    else:
        stamp.clear()
        shutil.rmtree(folder / "audio", ignore_errors=True)
        rng = np.random.default_rng(int(digest(folder.name), 16))
        clips, scenes = [], {}
        for number, scene in enumerate(progress(make_scenes(rng), folder.name)):
            key = f"{folder.name}-{number:05d}"
            path = folder / "audio" / f"{key}.flac"
            write_audio(path, _render(scene, rng), sample_rate)
            captions = tuple(_caption(scene, phrases, rng) for _ in range(_CAPTIONS))
            clips.append(Clip(key, path, path.name, captions))
            scenes[key] = scene.kind, [(sound.noun, sound.source) for sound in scene.sounds]
        write_table(folder / "sounds", ((k, " ".join([kind, *(n for n, _ in s)])) for k, (kind, s) in scenes.items()))
        write_table(folder / "sources", ((k, name) for k, (_, s) in scenes.items() for _, name in s if name))
        write_data_dir(folder, clips, ["The captions are synthetic: made by rule from the sounds' labels."])
        stamp.write()
    return (folder / "wav.scp").read_bytes().count(b"\n")


def _places(folder: Path) -> set[Path]:
    """Where the folder is, and where it was when its `wav.scp` was written."""
    table = folder / "wav.scp"
    first_line = table.read_bytes().partition(b"\n")[0] if table.is_file() else b""
    former = Path(os.fsdecode(first_line.partition(b" ")[2])).parent.parent
    return {folder.resolve(), former, former.resolve()}


def _render(scene: Scene, rng: np.random.Generator) -> Wave:
    waves = [sound.wave for sound in scene.sounds]
    wave = mix_waves(waves[0], waves[1], rng) if scene.kind == AT_ONCE else np.concatenate(waves)
    return wave / max(1.0, float(np.abs(wave).max()))


def _caption(scene: Scene, phrases: Mapping[str, Sequence[str]], rng: np.random.Generator) -> str:
    return str(rng.choice(_TEMPLATES[scene.kind])).format(*(rng.choice(phrases[s.noun]) for s in scene.sounds))
