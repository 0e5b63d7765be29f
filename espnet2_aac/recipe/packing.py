"""Stage 13: the model and its way of decoding as one file."""

from dataclasses import asdict, dataclass, replace

from espnet2_aac.config import Conf
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.fingerprint import Fingerprint, digest
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.recipe.reranking import WEIGHTS_FILE, Reranking
from espnet2_aac.recipe.step import Fingerprinted
from espnet2_aac.store.locate import PACKED_FILE
from espnet2_aac.store.scorers import reranking_embedder


@dataclass(frozen=True)
class Packing(Fingerprinted):
    experiment: Experiment

    def fingerprints(self) -> dict[str, Fingerprint]:
        value = digest(ModelSource(self.experiment).digest, self._inference(), self.experiment.inference.embedder)
        return {"": Fingerprint(self.experiment.folder, "pack", value, (PACKED_FILE,))}

    def make(self, part: str) -> None:
        from espnet2_aac.store.pack import pack

        trained, other = ModelSource(self.experiment).load(), self.experiment.inference.embedder
        if other is not None and trained.card.embedder is not None:
            embedder = reranking_embedder(trained.card.embedder, other)
            trained = replace(trained, card=replace(trained.card, embedder=embedder))
        pack(trained, self._inference(), self.experiment.folder / PACKED_FILE)

    def _inference(self) -> Conf:
        """Stage 11's settings, with tuned weights as plain ones."""
        config = self.experiment.inference
        conf = {key: getattr(config, key) for key in ("method", "fluency", "seed", "rerank_conf")}
        conf |= {key: asdict(getattr(config, key)) for key in ("sample_conf", "beam_conf")}
        conf |= {"scorers_conf": config.scorers_conf} if config.scorers_conf else {}
        if config.tune_rerank and config.method == "sample":
            name = self.experiment.test_sets[0]
            Reranking(self.experiment, [name]).require()
            conf["rerank_conf"] = formats.load("ranked", self.experiment.decode_dir(name) / WEIGHTS_FILE)["weights"]
        return conf
