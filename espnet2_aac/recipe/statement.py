"""What a result says about itself: the settings that matter or its departures from the paper, and its data's notes."""

from dataclasses import asdict

from espnet2_aac.config import Conf, flatten
from espnet2_aac.config.inference import InferenceConfig
from espnet2_aac.data.datadir import read_notes
from espnet2_aac.model_io.card import ModelCard, PhaseCard, SeenSet
from espnet2_aac.recipe.data_review import read_data_notes, remarks_on, unchecked_sets
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.reranking import Reranker
from espnet2_aac.reports import paper
from espnet2_aac.train.folder import without_paths

_OPTIONS = ("train_set", "valid_set", "pretrained_model")
_PRETRAINING_OPTIONS = ("pretrain_sets", "mixup_source", "mixup_count", "mixup_fluency")


def heading(experiment: Experiment) -> str:
    return "Departures from the paper" if experiment.compare_with_paper else "Settings and notes"


def statement(reranker: Reranker, set_name: str) -> list[str]:
    found = *of_the_model(reranker, set_name), *read_data_notes(reranker.experiment)
    seen = [source for sets in seen_by_member(reranker).values() for source in sets]
    if unchecked := unchecked_sets(reranker.experiment.workspace, seen, set_name):
        found += (
            f"The model does not record its clips of {', '.join(unchecked)}, so they were not compared with these.",
        )
    return list(dict.fromkeys([*found, *remarks_on(reranker.decoding(set_name).audio)]))


def seen_by_member(reranker: Reranker) -> dict[str, list[SeenSet]]:
    """Return the sets that trained or chose each member, by the prefix that names the member in a sentence."""
    experiment, found = reranker.experiment, {}
    for model in reranker.source.models:
        for member in model.members:
            seen, rate = list(member.card.seen), member.card.encoder.sample_rate
            uses = [(name, "training") for name in model.experiment.training_sets]
            uses += [(model.experiment.valid_set, "validation")] if model.experiment.trains else []
            if not any(source.digests for source in seen):  # its experiment knows what its card does not record
                seen += [SeenSet(name, role, rate) for name, role in uses]  # type: ignore[arg-type]
            if experiment.inference.tune_rerank and experiment.inference.method == "sample":
                seen.append(SeenSet(experiment.valid_set, "validation", rate))
            found[f"{member.name}: " if len(reranker.source.members) > 1 else ""] = seen
    return found


def of_the_model(reranker: Reranker, *scored_sets: str) -> list[str]:
    experiment, members = reranker.experiment, reranker.source.members
    own = [_of_model(experiment, member.card, scored_sets) for member in members]
    found = own[0]
    if len(members) > 1:
        shared = [line for line in own[0] if all(line in lines for lines in own)]
        found = [f"An ensemble of {len(members)} models: {', '.join(member.name for member in members)}."]
        for member, lines in zip(members, own, strict=True):
            found += [f"{member.name}: {line}" for line in lines if line not in shared]
        found += shared
    return found


def _of_model(experiment: Experiment, card: ModelCard, scored_sets: tuple[str, ...]) -> list[str]:
    decoding = experiment.inference
    found = paper.departures(card, decoding) if experiment.compare_with_paper else _settings(card, decoding)
    if card.encoder.untrained and any(phase.settings["freeze_encoder"] for phase in card.history[-1:]):
        found.append("The audio encoder is untrained: its weights are random.")
    if not experiment.compare_with_paper:
        dumps = {phase.settings.get("feats_precision", "fp32") for phase in card.history} - {"fp32"}
        found += [f"Trained on dumps that were computed in {precision}." for precision in sorted(dumps)]
        found += [f"Decoded in {decoding.precision}."] * (decoding.precision != "fp32")
    if decoding.method == "sample" and not decoding.fluency:
        found.append("No fluency filter in reranking.")
    found += [note for phase in card.history for note in phase.notes]
    for name in *experiment.training_sets, *scored_sets:
        found += read_notes(experiment.workspace.data(name))
    return found


def all_settings(experiment: Experiment) -> Conf:
    """Flat, for `compare`. Training's count only where the model was trained here."""
    conf: Conf = {"inference": asdict(experiment.inference), "inference_aac_model": experiment.inference_aac_model}
    conf |= {phase.name: flatten(phase.config.to_conf()) for phase in experiment.phases}
    if "reward" in conf:  # only what sets it apart, since the runs that it is compared with have no such phase
        conf["reward"] = {key: value for key, value in conf["reward"].items() if conf["finetune"].get(key) != value}
    conf |= {"ensemble_tags": " ".join(experiment.ensemble_tags)} if experiment.ensemble_tags else {}
    options = _OPTIONS * experiment.trains + _PRETRAINING_OPTIONS * experiment.pretrains
    return flatten(conf | {name: getattr(experiment, name) for name in options})


def _settings(card: ModelCard, decoding: InferenceConfig) -> list[str]:
    architecture, embedder = card.architecture, card.embedder
    encoder_conf = card.history[-1].settings["encoder_conf"] if card.history else {}
    model = (
        f"Model: the encoder {_named(card.encoder.name, encoder_conf)}; width {architecture.model_conf.width}; "
        + (f"fusion by {_named(fusion.name, fusion.conf)}; " if (fusion := architecture.fusion) else "")
        + f"{_named(architecture.postencoder, architecture.postencoder_conf)}; "
        f"{_named(architecture.decoder, architecture.decoder_conf)}; {architecture.vocab_size:,} tokens; "
        + (f"the embedder {_named(embedder.name, embedder.conf)}." if embedder else "no embedder.")
    )
    search = _named(decoding.method, asdict(decoding.search_conf))
    weights = {name: weight for name, weight in decoding.rerank_conf.items() if weight}
    ranking = "; " + _named("reranking, tuned from" if decoding.tune_rerank else "reranking", weights)
    return [model, *map(_phase, card.history), f"Decoding: {search}{ranking * (decoding.method == 'sample')}."]


def _phase(phase: PhaseCard) -> str:
    conf = phase.settings
    data = " and ".join([*phase.sets, *[f"{phase.mixups:,} mix-ups"] * bool(phase.mixups)])
    shown = {key: conf[key] for key in ("max_epoch", "batch_size", "accum_grad", "optim_conf", "seed", "feats_type")}
    shown |= {key: conf[key] for key in ("losses", "augmentations", "init_param") if conf[key]}
    shown |= {key: conf[key] for key in ("set_weights", "own_start_token", "start_from") if conf.get(key)}
    return f"{_named(f'The phase {phase.name}: {phase.updates:,} updates on {data}', shown)}."


def _named(name: str, conf: Conf) -> str:
    values = ", ".join(
        f"{key} {'none' if value is None else value}" for key, value in flatten(without_paths(conf)).items()
    )
    return f"{name} ({values})" if values else name
