"""What the rehearsal runs on: the real tables, generated audio, and small stand-ins for the pretrained models."""

import csv
import io
import json
import math
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import py7zr
import soundfile

from espnet2_aac.config.model import RELEASED_MODEL
from espnet2_aac.data.captions import normalize_caption
from test.support import hub

SPLITS = ("development", "validation", "evaluation", "test")
NAMINGS = (
    "{video}.wav",
    "Y{video}.wav",
    "{video}_{start}.flac",
    "{video}_{start:06d}.wav",
    "{video}_{start_ms}_{end_ms}.wav",
    "Y{video}_{start}.000_{end}.000.wav",
    "{caption_id}/audio.wav",
)
DETECTOR = "echecker_clotho_audiocaps_base.ckpt"
SECONDS = 0.2, 0.4  # of a clip: little longer than BEATs' shortest input
_MIXUPS = 50_000
_WORDS = 1000
_FAULTS = ("empty", "broken", "too short", "over-long")


@dataclass(frozen=True)
class Corpus:
    root: Path

    @property
    def served(self):
        """The files of Zenodo and GitHub."""
        return self.root / "served"

    @property
    def audiocaps(self):
        return self.root / "audiocaps"

    @property
    def repositories(self):
        return {
            RELEASED_MODEL: self.root / "release",
            "facebook/bart-base": self.root / "tokenizer",
            "hkunlp/instructor-xl": self.root / "embedder",
            "sentence-transformers/paraphrase-TinyBERT-L6-v2": self.root / "embedder",
            "google-bert/bert-base-uncased": self.root / "detector/bert",
            "datasets/slseanwu/clotho-chatgpt-mixup-50K": self.root / "mixups",
        }

    def rows(self, split):
        """Of one of Clotho's tables."""
        encoding, delimiter = ("latin-1", ";") if split == "test" else ("utf-8", ",")
        with (self.served / _table_name(split)).open(encoding=encoding, newline="") as stream:
            return list(csv.DictReader(stream, delimiter=delimiter))

    def generate(self, data, share, bad_clips):
        """From the reference data's folder. A corpus that was made with the same settings is kept."""
        done, settings = self.root / "settings.json", json.dumps({"share": share, "bad_clips": bad_clips})
        if done.exists() and done.read_text() == settings:
            return
        shutil.rmtree(self.root, ignore_errors=True)
        rng = np.random.default_rng(0)
        for split in SPLITS:
            _copy_rows(data / "clotho_tables" / _table_name(split), self.served / _table_name(split), share)
            self._write_archive(split, rng)
        _copy_rows(data / "audiocaps_tables/train.csv", self.audiocaps / "train.csv", share)
        self._write_audiocaps(bad_clips, rng)
        captions = {
            row["file_name"]: [row[f"caption_{number}"] for number in range(1, 6)] for row in self.rows("development")
        }
        self._write_mixups(captions, math.ceil(share * _MIXUPS), rng)
        self._write_models(data, captions)
        done.write_text(settings)

    def _write_archive(self, split, rng):
        quick = [{"id": py7zr.FILTER_LZMA2, "preset": 0}]
        with py7zr.SevenZipFile(self.served / f"clotho_audio_{split}.7z", "w", filters=quick) as archive:
            for row in self.rows(split):
                archive.writestr(_sound(rng, 44100), f"{split}/{row['file_name']}")

    def _write_audiocaps(self, bad_clips, rng):
        """8 % of the clips are missing, and 0.4 % are bad. Each naming has a folder."""
        with (self.audiocaps / "train.csv").open(encoding="utf-8", newline="") as stream:
            rows = list(csv.DictReader(stream))
        for number, row in enumerate(rows):
            if number % 25 in (7, 19):
                continue
            start, naming = int(row["start_time"]), number % len(NAMINGS)
            times = {"start": start, "end": start + 10, "start_ms": 1000 * start, "end_ms": 1000 * (start + 10)}
            name = NAMINGS[naming].format(video=row["youtube_id"], caption_id=row["audiocap_id"], **times)
            path = self.audiocaps / f"naming{naming}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            fault = _FAULTS[number // 250 % len(_FAULTS)] if bad_clips and number % 250 == 0 else None
            if fault in ("empty", "broken"):
                path.write_bytes(b"" if fault == "empty" else rng.bytes(2000))
            else:
                rate, channels = ((16000, 1), (32000, 1), (22050, 2))[number % 3]
                seconds = {"too short": 0.01, "over-long": 45}.get(fault)
                path.write_bytes(_sound(rng, rate, channels, path.suffix[1:], seconds))

    def _write_mixups(self, captions, count, rng):
        names, entries = list(captions), []
        for _ in range(count):
            pair = rng.choice(len(names), 2, replace=False).tolist()
            texts = [captions[names[index]][rng.integers(5)] for index in pair]
            entries.append(
                {
                    "prompt": "Mix these captions:\n\n" + "\n".join(texts),
                    "selected_pair": pair,
                    "audio_files": [names[index] for index in pair],
                    "true_captions": texts,
                    "chatgpt_mixups": [" while ".join(" ".join(text.split()[:10]) for text in texts)],
                }
            )
        (folder := self.root / "mixups").mkdir()
        (folder / "clotho_development_chatgpt_mixups.json").write_text(json.dumps({"dataset": entries}))
        rejected = [{"idx": [entry, 0]} for entry in range(0, count, 100)]
        (folder / "clotho_development_chatgpt_mixups_err.json").write_text(json.dumps(rejected))

    def _write_models(self, data, captions):
        counts = Counter(word for own in captions.values() for text in own for word in normalize_caption(text).split())
        words = [word for word, _ in counts.most_common(_WORDS)]
        hub.write_tokenizer(self.root / "tokenizer", words)
        hub.write_instructor(self.root / "embedder", words, 16)
        shutil.copy(hub.write_detector(self.root / "detector")[0], self.served / DETECTOR)
        (self.root / "release").mkdir()
        for path in (data / "reference/released").iterdir():
            shutil.copyfile(path, self.root / "release" / path.name)


def _table_name(split):
    return "clotho_metadata_test.csv" if split == "test" else f"clotho_captions_{split}.csv"


def _copy_rows(source, target, share):
    """The header and the first rows, byte for byte."""
    header, *rows = source.read_bytes().splitlines(keepends=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(b"".join([header, *rows[: math.ceil(share * len(rows))]]))


def _sound(rng, rate, channels=1, kind="wav", seconds=None):
    """A file with a tone of its own."""
    time = np.arange(int(rate * (seconds or rng.uniform(*SECONDS)))) / rate
    wave = rng.uniform(0.1, 0.5) * np.sin(2 * np.pi * rng.uniform(100, 4000) * time)
    soundfile.write(file := io.BytesIO(), np.tile(wave[:, None], channels), rate, format=kind)
    return file.getvalue()
