"""Stage 13: the model and its way of decoding as one file."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from espnet2_aac.config import Conf
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.fingerprint import Fingerprint, digest
from espnet2_aac.fileio.output import Stamped
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.recipe.reranking import CAPTIONS_FILE, RERANK_FILE, Reranker, Reranking
from espnet2_aac.store.locate import PACKED_FILE
from espnet2_aac.store.scorers import reranking_embedder


@dataclass(frozen=True)
class Packing(Stamped):
    name, stage = "pack", 13
    experiment: Experiment

    @property
    def folder(self) -> Path:
        return self.experiment.folder

    @cached_property
    def fingerprint(self) -> Fingerprint:
        override = self.experiment.inference.embedder
        value = digest(ModelSource(self.experiment).digest, self._inference(), override)
        # Version 1 packed another embedder without the model's other settings for it, so that is packed again.
        return Fingerprint(self.folder, self.name, digest(value) if override else value, (PACKED_FILE,))

    def write(self, device: str) -> None:
        from espnet2_aac.store.pack import pack

        members, override = ModelSource(self.experiment).load(), self.experiment.inference.embedder
        cards = [
            replace(card, embedder=card.embedder and reranking_embedder(card.embedder, override))
            for card in (member.card for member in members)
        ]
        members = [replace(member, card=card) for member, card in zip(members, cards, strict=True)]
        pack(members, self._inference(), self.folder / PACKED_FILE)

    def _inference(self) -> Conf:
        """Stage 11's settings, with tuned weights as plain ones."""
        config = self.experiment.inference
        conf = {key: getattr(config, key) for key in ("method", "fluency", "seed", "rerank_conf")}
        conf |= {key: asdict(getattr(config, key)) for key in ("sample_conf", "beam_conf")}
        conf |= {"scorers_conf": config.scorers_conf} if config.scorers_conf else {}
        conf |= {} if config.precision == "fp32" else {"precision": config.precision}
        if config.tune_rerank and config.method == "sample":
            (tuned := Reranking(Reranker(self.experiment), self.experiment.test_sets[0])).require([CAPTIONS_FILE])
            conf["rerank_conf"] = formats.load("ranked", tuned.folder / RERANK_FILE)["weights"]
        return conf
