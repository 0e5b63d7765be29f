"""From the options of `aac.sh` and its YAML files to an `Experiment`."""

from collections.abc import Callable, Mapping
from pathlib import Path

from espnet2_aac.config import Conf, flatten, merge, parse_overrides, read_config
from espnet2_aac.decode import SCORERS
from espnet2_aac.errors import AacError
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.scoring.catalog import resolve_names
from espnet2_aac.settings.inference import InferenceConfig
from espnet2_aac.settings.mixups import LlmSettings
from espnet2_aac.settings.training import TrainConfig, read_train_conf
from espnet2_aac.validation import build

_DESCRIBE_THE_MODEL = ("encoder", "postencoder", "model_conf", "decoder", "tokenizer", "embedder", "feats_")
_AS_GIVEN = (
    "workdir", "train_set", "valid_set", "mixup_source", "mixup_file", "pretrained_model", "inference_aac_model",
    "other_encoder_args", "submission_set", "submission_label", "submission_template", "submission_report",
)  # fmt: skip


def configure(options: Mapping[str, str]) -> Experiment:
    """`options` are the shell's variables, all as text."""
    pretrain_conf, pretrain_where = _layered(options, "aac", read_train_conf)
    if options["feats_type"]:
        pretrain_conf["feats_type"] = options["feats_type"]
    if options["beats"] != "downloads" and str(pretrain_conf["encoder"]).lower() == "beats":
        pretrain_conf["encoder_conf"] = {"checkpoint": options["beats"]} | (pretrain_conf.get("encoder_conf") or {})
    pretrain = TrainConfig.from_conf(pretrain_conf, pretrain_where)

    changes, finetune_where = _layered(options, "finetune")
    if keys := [key for key in changes if str(key).startswith(_DESCRIBE_THE_MODEL)]:
        raise AacError(f"{finetune_where}: {keys[0]!r} describes the model, so it belongs in {options['aac_config']}")
    finetune = TrainConfig.from_conf(merge(pretrain_conf | {"epoch_clips": None}, changes), finetune_where)

    if finetune.freeze_encoder and not pretrain.freeze_encoder:
        raise AacError(f"{finetune_where}: an encoder that pre-training changed cannot be frozen again")
    overridden = flatten(parse_overrides(options["aac_args"], "--aac_args")).keys() & flatten(changes).keys()
    if overridden and options["pretrained_model"]:
        raise AacError(f"{finetune_where} sets {min(overridden)} too, and nothing is pre-trained; use --finetune_args")

    llm = None
    if options["mixup_source"] == "llm":
        llm = build(
            LlmSettings, parse_overrides(options["mixup_args"], "--mixup_args", ("model", "prompt")), "--mixup_args"
        )
    elif options["mixup_args"]:
        raise AacError("--mixup_args sets up an LLM, so it needs --mixup_source llm")

    default_tag = Path(options["aac_config"]).stem.removeprefix("train_")
    if pretrain.feats_type == "raw":
        default_tag += "_raw"
    names = (Path(options[name]).stem for name in ("inference_config", "inference_aac_model"))
    default_inference_tag = "_".join(filter(None, names))
    settings = {name: options[name] for name in _AS_GIVEN} | {
        "tag": options["tag"] or default_tag,
        "test_sets": options["test_sets"].split(),
        "pretrain_sets": options["pretrain_sets"].split(),
        "mixup_count": int(options["mixup_count"]),
        "mixup_fluency": options["mixup_fluency"] == "true",
        "llm": llm,
        "pretrain": pretrain,
        "finetune": finetune,
        "inference": build(InferenceConfig, *_layered(options, "inference")),
        "inference_tag": options["inference_tag"] or default_inference_tag,
        "metrics": resolve_names(options["metrics"].split()),
        "ngpu": int(options["ngpu"]),
    }
    experiment = build(Experiment, settings, "the options")
    for name in experiment.inference.rerank_conf:
        SCORERS.target(name)
    return experiment


def _layered(options: Mapping[str, str], kind: str, read: Callable[[Path], Conf] = read_config) -> tuple[Conf, str]:
    """`--<kind>_config` with `--<kind>_args` laid over it, and how messages name the two."""
    path, overrides = options[f"{kind}_config"], options[f"{kind}_args"]
    conf = merge(read(Path(path)), parse_overrides(overrides, f"--{kind}_args"))
    return conf, f"{path} with --{kind}_args" if overrides else path
