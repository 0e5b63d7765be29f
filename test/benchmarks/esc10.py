"""Does the ESC-10 model listen? python -m test.benchmarks.esc10 WORKDIR ESC10

It captions, through the command and the packed model, two-sound scenes that are mixed here from fold 5 at
44.1 kHz, and the recipe's test clips with their audio shuffled. Then it searches fold 5 for each sound.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

NOUNS = ["dog", "rain", "waves", "baby", "clock", "sneeze", "helicopter", "chainsaw", "rooster", "fire"]
QUERIES = [
    "a dog barks", "rain falls", "sea waves", "a baby cries", "a clock ticks", "a sneeze", "a helicopter flies",
    "a chainsaw", "a rooster crows", "a fire crackles",
]  # fmt: skip


def outside_scenes(esc10, folder, rng):
    """Plain sums and joins, with no code of the recipe's."""
    recordings = [(NOUNS[int(path.parent.name[:3]) - 1], path) for path in sorted(esc10.rglob("5-*.ogg"))]
    for number, (noun, path) in enumerate(recordings):
        other, other_path = rng.choice([recording for recording in recordings if recording[0] != noun])
        waves = [soundfile.read(p, always_2d=True)[0].mean(axis=1) for p in (path, other_path)]
        padded = [np.pad(wave, (0, max(map(len, waves)) - len(wave))) for wave in waves]
        scenes = {
            "in a row": np.concatenate(waves),
            "at once, equally loud": sum(wave / wave.std() for wave in padded),
            "at once, as recorded": sum(padded),
        }
        for kind, wave in scenes.items():
            soundfile.write(file := folder / f"{number} {kind}.wav", 0.9 * wave / np.abs(wave).max(), 44100)
            yield file, kind, {noun, other}


def shuffled_clips(data, folder, rng):
    clips = [line.split() for line in (data / "sounds").read_text().splitlines()]
    for (key, _, *nouns), (other, *_) in zip(clips, rng.sample(clips, len(clips)), strict=True):
        (file := folder / f"{key}.flac").symlink_to(data / "audio" / f"{other}.flac")
        yield file, "test clips, audio shuffled", set(nouns)


def precisions_at_8(model, esc10):
    """Fold 5 has 8 files of each sound."""
    files = sorted(esc10.rglob("5-*.ogg"))
    for number, query in enumerate(QUERIES, 1):
        hits = subprocess.check_output(["espnet2-aac", "search", "--model", model, "--json", "--top=8", query, *files])
        yield np.mean([int(Path(json.loads(hit)["file"]).parent.name[:3]) == number for hit in hits.splitlines()])


def main(workdir, esc10):
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), random.Random(0)
        scenes = [*outside_scenes(esc10, folder, rng), *shuffled_clips(workdir / "data/esc10_test", folder, rng)]
        command = ["espnet2-aac", "caption", "--model", workdir / "exp/train/model.zip", "--json", folder]
        named = defaultdict(set)
        for line in map(json.loads, subprocess.check_output(command).splitlines()):
            named[line["file"]] |= set(line["caption"].split()) & set(NOUNS)
    counts = defaultdict(lambda: np.zeros(2))
    for file, kind, present in scenes:
        counts[kind] += 2 * len(present & named[str(file)]), len(present) + len(named[str(file)])
    for kind, (hits, total) in counts.items():
        print(f"F1 {hits / total:.3f}  {kind}")
    found = list(precisions_at_8(workdir / "exp/train/model.zip", esc10))
    print(f"Precision at 8 {np.mean(found):.3f}  search; by sound:", *map("{} {:.2f}".format, NOUNS, found))


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
