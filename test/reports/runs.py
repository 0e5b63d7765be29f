"""Work folders with scored decodings, as stage 12 leaves them, but with no model behind them."""

import random
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.data import formats
from espnet2_aac.data.captions import format_candidates
from espnet2_aac.data.datadir import Clip, write_data_dir
from espnet2_aac.decode.hypothesis import Hypothesis, NBest, nbest_record
from espnet2_aac.metrics.score import evaluate
from test.metrics.test_scores import NAMES, REFERENCES

SETTINGS = {
    **{f"{phase}.optim_conf.lr": 0.002 for phase in ("pretrain", "finetune")},
    **{f"{phase}.loss_conf.infonce_weight": 1.0 for phase in ("pretrain", "finetune")},
    "pretrain.encoder": "beats",
    "inference.method": "sample",
    "inference.seed": 0,
    "inference.sample_conf.candidates": 50,
    "inference.beam_conf.beams": 4,
    "inference.rerank_conf.decoder": 0.3,
    "inference.rerank_conf.encoder": 0.7,
    "inference_aac_model": "",
    "ensemble_tags": [],
}
BEAM = {"inference.method": "beam"}


@dataclass(frozen=True)
class Runs:
    folder: Path
    clips: int = 40
    suffix: str = ""  # of each clip's first reference
    cautions: tuple[str, ...] = ()

    def add(self, tag, inference_tag="decode", seed=1, right=0.5, settings=None, on="test", model=None, metrics=()):
        """A decoding in which about the share `right` of the captions are good."""
        rows = sorted(zip(NAMES, REFERENCES, strict=True))[: self.clips]
        clips = [
            Clip(f"c{i:02}", self.folder / "audio" / f"{i}.wav", name, (first + self.suffix, second))
            for i, (name, (first, second)) in enumerate(rows)
        ]
        write_data_dir(self.folder / "data" / on, clips)
        rng = random.Random(f"{tag}/{inference_tag}")
        captions = [clip.captions[0] if rng.random() < right else "a thing moves through the air" for clip in clips]
        names, references = [clip.name for clip in clips], [clip.captions for clip in clips]
        record = evaluate(names, captions, references, metrics or ["bleu_4", "cider_d", "vocab.cands"]).to_record()
        seeds = {"tag": tag, "inference_tag": inference_tag, "pretrain.seed": seed, "finetune.seed": seed}
        record["system"] = {
            "model": model or f"{self.folder}/{tag}",
            "departures": [],
            "cautions": list(self.cautions),
            "settings": SETTINGS | seeds | (settings or {}),
        }
        folder = self.folder / "exp" / tag / "decode" / inference_tag / on
        formats.save("scores", folder / "scores.json", record)
        (folder / "captions.csv").write_text(format_candidates(zip(names, captions, strict=True)))
        lists = [NBest((Hypothesis(text, -1, -1), Hypothesis("rain", -2, -2)), None) for text in captions]
        formats.save_lines("nbest", folder / "ranked.jsonl", map(nbest_record, (clip.id for clip in clips), lists))
        return folder
