"""Derives the models and decodings of the paper's ablation from an experiment."""

from dataclasses import replace

from espnet2_aac.config import Conf, merge, parse_overrides
from espnet2_aac.config.inference import PAPER_WEIGHTS
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.data.datadir import read_captions
from espnet2_aac.errors import AacError
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.mixups import Mixups

_DECODINGS: dict[str, Conf] = {
    "hybrid": {"tune_rerank": True},
    "decoder": {"rerank_conf": PAPER_WEIGHTS | {"decoder": 1, "encoder": 0}},
    "encoder": {"rerank_conf": PAPER_WEIGHTS | {"decoder": 0, "encoder": 1}},
    "consensus": {"rerank_conf": PAPER_WEIGHTS | {"consensus": 0.01}, "tune_rerank": True},
    "beam": {"method": "beam"},
}


def variant_of(experiment: Experiment, model: str, decoding: str) -> Experiment:
    """Return the experiment behind one row of the ablation.

    Args:
        experiment: the full model.
        model: full, no_mixup, no_embedding or other_encoder.
        decoding: hybrid, decoder, encoder, consensus or beam.
    """
    if not experiment.has_mixups or experiment.pretrain.embedder is None:
        raise AacError(
            "the ablation starts from a full model: one that is pre-trained here, with mix-ups and an embedder"
        )
    paper: Conf = {"method": "sample", "rerank_conf": PAPER_WEIGHTS, "scorers_conf": {}, "tune_rerank": False}
    inference = replace(experiment.inference, **paper | _DECODINGS[decoding])
    decoded = replace(experiment, inference=inference, inference_tag=f"{experiment.inference_tag}_{decoding}")
    if model == "full":
        return decoded
    variant = replace(decoded, tag=f"{experiment.tag}_{model}", pretrain_tag="", finetune_tag="")
    if model == "no_embedding":
        return _changed(variant, {"embedder": None})
    if model == "other_encoder":
        if not experiment.other_encoder_args:
            raise AacError("the recipe names no other encoder; give one with --other_encoder_args")
        return _changed(variant, parse_overrides(experiment.other_encoder_args, "--other_encoder_args"))
    if model != "no_mixup":
        raise AacError(f"unknown variant {model!r}")
    if not experiment.pretrain_sets:  # then on the training set, for as many updates as the mix-ups gave
        mixups = len(read_captions(Mixups(experiment).folder)) or experiment.mixup_count
        variant = replace(
            variant, pretrain=replace(variant.pretrain, epoch_clips=variant.pretrain.epoch_clips or mixups)
        )
    weights = {name: weight for name, weight in variant.pretrain.set_weights.items() if name != "mixups"}
    return replace(variant, mixup_source="none", pretrain=replace(variant.pretrain, set_weights=weights))


def _changed(experiment: Experiment, changes: Conf) -> Experiment:
    """Lay `changes` over the config of each of an experiment's phases."""

    def changed(config: TrainConfig) -> TrainConfig:
        return TrainConfig.from_conf(merge(config.to_conf(), changes), "--other_encoder_args")

    reward = experiment.reward and changed(experiment.reward)
    return replace(
        experiment, pretrain=changed(experiment.pretrain), finetune=changed(experiment.finetune), reward=reward
    )
