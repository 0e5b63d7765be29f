"""Stage 13: the model and its way of decoding as one file.

Stage 13: the packed model and its model card, as a folder for `hf upload`.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from espnet2_aac.cache.keys import digest, signature
from espnet2_aac.cache.results import WholeResult
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.config import Conf
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import copy_file, write_text
from espnet2_aac.data.formats import Record
from espnet2_aac.errors import AacError
from espnet2_aac.inference.rerankers import reranking_embedder
from espnet2_aac.model_io.card import CARD_FILE, parse_card
from espnet2_aac.model_io.files import PACKED_FILE, locate_model, readers
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.model_source import ModelSource
from espnet2_aac.recipe.reranking import CAPTIONS_FILE, RERANK_FILE, Reranker, Reranking
from espnet2_aac.recipe.scoring import Scoring, describe_models
from espnet2_aac.reports.model_card import hub_readme
from espnet2_aac.reports.statement import heading

_HUB_MODEL, _HUB_CARD = f"hub/{PACKED_FILE}", "hub/README.md"


def refuse_to_replace_input(experiment: Experiment) -> None:
    """Raise if stage 13 would write over a model that this very experiment starts from or decodes."""
    sources = [(f"--{name}", getattr(experiment, name)) for name in ("pretrained_model", "inference_aac_model")]
    sources += [(f"init_param {p.text}", p.model) for phase in experiment.phases for p in phase.config.init_params]
    written = {(experiment.folder / name).resolve() for name in (PACKED_FILE, _HUB_MODEL)}
    for option, source in sources:
        with suppress(AacError):  # a model that cannot be found is reported by stage 1
            source = str(locate_model(source)) if source and Path(source).is_dir() else source
        if source and Path(source).expanduser().resolve() in written:
            raise AacError(
                f"{source}: stage 13 would replace this file, which is the run's own {option}. "
                "Give another --tag, or move the file out of the experiment's folder and name it there"
            )


@dataclass(frozen=True)
class Packing(WholeResult):
    name, stage = "pack", 13
    experiment: Experiment

    @cached_property
    def stamp(self) -> Stamp:
        override = self.experiment.inference.embedder
        refuse_to_replace_input(self.experiment)
        value = digest(ModelSource(self.experiment).digest, self._decoding_settings(), override)
        key = digest(value, signature(override)) if override else value
        return Stamp(self.experiment.folder, self.name, key, (PACKED_FILE,))

    def write(self, device: str) -> None:
        from espnet2_aac.model_io.pack import pack

        members, override = ModelSource(self.experiment).load(), self.experiment.inference.embedder
        for index, member in enumerate(members):
            embedder = member.card.embedder and reranking_embedder(member.card.embedder, override)
            members[index] = replace(member, card=replace(member.card, embedder=embedder))
        pack(members, self._decoding_settings(), self.folder / PACKED_FILE)

    def _decoding_settings(self) -> Conf:
        """Stage 11's settings, with tuned weights as plain ones."""
        config = self.experiment.inference
        conf = {key: getattr(config, key) for key in ("method", "fluency", "seed", "rerank_conf")}
        conf |= {key: asdict(getattr(config, key)) for key in ("sample_conf", "beam_conf")}
        conf |= {"scorers_conf": config.scorers_conf} if config.scorers_conf else {}
        conf |= {} if config.precision == "fp32" else {"precision": config.precision}
        if self.experiment.tunes_reranking:
            tuned = Reranking(Reranker(self.experiment), self.experiment.test_sets[0])
            tuned.require(editable=[CAPTIONS_FILE])
            conf["rerank_conf"] = formats.load("ranked", tuned.folder / RERANK_FILE)["weights"]
        return conf


@dataclass(frozen=True)
class Sharing(WholeResult):
    name, stage = "share", 13
    experiment: Experiment

    @cached_property
    def stamp(self) -> Stamp:
        packing = Packing(self.experiment)
        packing.require()
        return Stamp(
            self.experiment.folder, self.name, digest(packing.stamp.key, self._readme), (_HUB_MODEL, _HUB_CARD)
        )

    def write(self, device: str) -> None:
        copy_file(self.folder / PACKED_FILE, self.folder / _HUB_MODEL)
        write_text(self.folder / _HUB_CARD, self._readme)

    @cached_property
    def _readme(self) -> str:
        """The model card."""
        experiment, reranker = self.experiment, Reranker(self.experiment)
        scores: dict[str, Record | None] = dict.fromkeys(experiment.scored_sets)
        for name in scores:
            with suppress(AacError):  # the card then says that the set was not scored
                scores[name] = Scoring(reranker, name).read()
        cards = [parse_card(*read(CARD_FILE)) for read in readers(self.folder / PACKED_FILE)]
        title = heading(experiment.compare_with_paper)
        return hub_readme(experiment.tag, cards, scores, title, describe_models(reranker))
