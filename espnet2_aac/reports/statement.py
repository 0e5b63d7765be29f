"""Puts into sentences how a model was trained and decoded: its settings, or its departures from the paper."""

from collections.abc import Iterator
from dataclasses import asdict

from espnet2_aac.config import Conf, flatten
from espnet2_aac.config.inference import InferenceConfig
from espnet2_aac.config.model import RELEASED_MODEL
from espnet2_aac.config.trainer import RESUMABLE_KEYS, usable_warmup
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.model_io.card import ModelCard, PhaseCard
from espnet2_aac.train.folder import without_paths

# The built-in components' own defaults, so that spelling one out is no departure.
COMPONENTS: Conf = {
    "encoder_conf": {"checkpoint": RELEASED_MODEL, "layer": 10},
    "postencoder_conf": {"layers": 2, "heads": 12, "ffn_size": 1536, "kernel_size": 31, "dropout": 0.1},
    "embedder_conf": {"model": "hkunlp/instructor-xl", "instruction": "Represent the audio caption: "},
}
STANDING = (
    "In every run, and on purpose: padding never changes a clip's result, a mix-up's ratio always holds, a frozen "
    "encoder is in evaluation mode, validation uses all captions, and decoder scores are kept from decoding "
    "(see docs/paper.md)."
)
# Its Table 2, on the 1,045 clips of Clotho's evaluation split.
_FIGURES = {
    "sample": {"meteor": 0.193, "cider_d": 0.506, "spice": 0.146, "spider": 0.326, "spider_fl": 0.326},
    "beam": {"meteor": 0.187, "cider_d": 0.474, "spice": 0.134, "spider": 0.304, "spider_fl": 0.303},
}
_FINETUNING: Conf = {"max_epoch": 40, "accum_grad": 4, "optim_conf": {"lr": 2e-5}}
_BEATS_FILE = "BEATs_iter3_plus_AS2M_finetuned_on_AS2M_cpt1.pt"
_MIXUPS = 50_000

_MODEL_KEYS = ("encoder", "fusion", "postencoder", "model_conf", "decoder", "tokenizer", "embedder")
_NOT_LISTED = {*RESUMABLE_KEYS, "seed", "keep_nbest_models", "feats_type", "feats_bits"} - {"max_epoch"}


def heading(compare_with_paper: bool) -> str:
    """Return the title under which results show what `describe_model` says."""
    return "Departures from the paper" if compare_with_paper else "Settings and notes"


def describe_model(card: ModelCard, decoding: InferenceConfig, compare_with_paper: bool) -> list[str]:
    """Return the sentences that every result of this model and decoding must state."""
    found = departures(card, decoding) if compare_with_paper else _settings(card, decoding)
    if card.encoder.untrained and card.history and card.history[-1].settings["freeze_encoder"]:
        found.append("The audio encoder is untrained: its weights are random.")
    if not compare_with_paper:
        dumps = {phase.settings.get("feats_precision", "fp32") for phase in card.history} - {"fp32"}
        found += [f"Trained on dumps that were computed in {precision}." for precision in sorted(dumps)]
        if decoding.precision != "fp32":
            found.append(f"Decoded in {decoding.precision}.")
    if decoding.method == "sample" and not decoding.fluency:
        found.append("No fluency filter in reranking.")
    return found + [note for phase in card.history for note in phase.notes]


def paper_figures(set_name: str, clips: int, method: str) -> dict[str, float] | None:
    return _FIGURES[method] if (set_name, clips) == ("clotho_evaluation", 1045) else None


def departures(card: ModelCard, decoding: InferenceConfig) -> list[str]:
    """In sentences."""
    found = list(card.notes)
    for phase in card.history:
        found += [*in_settings(phase.settings, phase.name), *_in_updates(phase), *_in_data(phase)]
    return [*found, *_in_decoding(decoding)]


def in_settings(conf: Conf, phase: str) -> Iterator[str]:
    paper = TrainConfig.from_conf(COMPONENTS | ({} if phase == "pretrain" else _FINETUNING), "the paper")
    changed = _differences(conf, paper.to_conf())
    if conf["encoder_conf"].get("checkpoint", "") in (None, _BEATS_FILE):
        del changed["encoder_conf.checkpoint"]
    if model := [text for key, text in changed.items() if key.startswith(_MODEL_KEYS)]:
        yield f"Model: {', '.join(model)}."
    if rest := [text for key, text in changed.items() if not key.startswith(_MODEL_KEYS) and key not in _NOT_LISTED]:
        yield f"{_title(phase)}: {', '.join(rest)}."
    if conf["feats_type"] == "dumped":
        yield (
            f"Trained on dumped features ({conf['feats_bits']} bits): the token grid is masked in place of "
            "SpecAugment on the spectrogram, and a mix-up keeps one gain and offset."
        )


def _in_updates(phase: PhaseCard) -> Iterator[str]:
    conf, title = phase.settings, _title(phase.name)
    warmup = conf["scheduler_conf"].get("warmup_steps", 0)
    if conf["scheduler"] == "warmuplineardecay" and warmup >= phase.updates:
        yield f"{title} has only {phase.updates} updates, so its warm-up takes {usable_warmup(warmup, phase.updates)}."
    if conf["accum_grad"] % phase.devices:
        yield f"{title} shares an update among {phase.devices} devices, so InfoNCE sees smaller batches."


def _in_data(phase: PhaseCard) -> Iterator[str]:
    if phase.name != "pretrain":
        if phase.sets != ("clotho_development",):
            yield f"Fine-tuned on {' and '.join(phase.sets)}, not on Clotho."
        return
    if "audiocaps_train" not in phase.sets:
        yield f"No AudioCaps: pre-training used {' and '.join([*phase.sets, *['mix-ups'] * bool(phase.mixups)])} alone."
    if not phase.mixups:
        yield "Pre-training used no mix-ups."
    elif not 0.98 * _MIXUPS <= phase.mixups <= _MIXUPS:
        yield f"{phase.mixups:,} mix-ups, not the paper's {_MIXUPS:,}."


def _in_decoding(config: InferenceConfig) -> Iterator[str]:
    unused = ("beam_conf",) if config.method == "sample" else ("sample_conf", "rerank_conf", "scorers", "embedder")
    without_effect = ("seed", "batch_size", "tune_rerank", *unused, *["fluency_"] * (not config.uses_detector))
    changed = _differences(without_paths(asdict(config)), asdict(InferenceConfig()))
    if texts := [text for key, text in changed.items() if key != "fluency" and not key.startswith(without_effect)]:
        yield f"Decoding: {', '.join(texts)}."


def _differences(conf: Conf, paper: Conf) -> dict[str, str]:
    """`key value (paper: value)` for each setting that differs, by key."""
    expected = flatten(paper)
    return {
        key: f"{key} {'none' if value is None else value}"
        + (f" (paper: {expected[key]})" if expected.get(key) not in (None, []) else "")
        for key, value in flatten(conf).items()
        if key not in expected or expected[key] != value
    }


def _title(phase: str) -> str:
    return {"pretrain": "Pre-training", "reward": "Reward training"}.get(phase, "Fine-tuning")


def training_data(phase: PhaseCard) -> str:
    """Name the sets and the number of mix-ups that a phase was trained on."""
    return " and ".join([*phase.sets, f"{phase.mixups:,} mix-ups"] if phase.mixups else phase.sets)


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
    shown = {key: conf[key] for key in ("max_epoch", "batch_size", "accum_grad", "optim_conf", "seed", "feats_type")}
    shown |= {key: conf[key] for key in ("losses", "augmentations", "init_param") if conf[key]}
    shown |= {key: conf[key] for key in ("set_weights", "own_start_token", "start_from") if conf.get(key)}
    return f"{_named(f'The phase {phase.name}: {phase.updates:,} updates on {training_data(phase)}', shown)}."


def _named(name: str, conf: Conf) -> str:
    values = ", ".join(
        f"{key} {'none' if value is None else value}" for key, value in flatten(without_paths(conf)).items()
    )
    return f"{name} ({values})" if values else name
