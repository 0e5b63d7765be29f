"""From the options of `aac.sh` and its YAML files to an `Experiment`."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from espnet2_aac.config import Conf, flatten, merge, parse_overrides, read_config
from espnet2_aac.config.inference import InferenceConfig
from espnet2_aac.config.training import TrainConfig, read_train_conf
from espnet2_aac.config.validation import build
from espnet2_aac.decode import SCORERS
from espnet2_aac.errors import AacError
from espnet2_aac.metrics.catalog import resolve_names
from espnet2_aac.mixup.prompt import LlmSettings
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.variants import variant_of
from espnet2_aac.train.folder import config_record, read_record

_DESCRIBE_THE_MODEL = ("encoder", "fusion", "postencoder", "model_conf", "decoder", "tokenizer", "embedder", "feats_")
_AS_GIVEN = (
    "workdir", "train_set", "valid_set", "mixup_source", "mixup_file", "pretrained_model", "inference_aac_model",
    "other_encoder_args", "submission_set", "submission_label", "submission_template", "submission_report",
    "pretrain_tag", "finetune_tag",
)  # fmt: skip


def configure(options: Mapping[str, str]) -> Experiment:
    """`options` are the shell's variables, all as text."""
    pretrain_conf, pretrain_where = _layered(options, "aac", partial(read_train_conf, former=_keeps_former(options)))
    if options["feats_type"]:
        pretrain_conf["feats_type"] = options["feats_type"]
    if options["beats"] != "downloads" and str(pretrain_conf["encoder"]).lower() == "beats":
        pretrain_conf["encoder_conf"] = {"checkpoint": options["beats"]} | (pretrain_conf.get("encoder_conf") or {})
    pretrain = TrainConfig.from_conf(pretrain_conf, pretrain_where)

    changes, finetune_where = _later_phase(options, "finetune")
    not_inherited: Conf = {"epoch_clips": None, "set_weights": {}, "own_start_token": []}
    not_inherited |= {} if options["pretrained_model"] else {"init_param": []}
    finetune = TrainConfig.from_conf(merge(pretrain_conf | not_inherited, changes), finetune_where)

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

    default_tag = _default_tag(options) + "_raw" * (pretrain.feats_type == "raw")
    members = sorted(options["ensemble_tags"].split())  # so that their order changes nothing
    if members:
        default_tag = "_".join(["ensemble", *members])
    names = (Path(options[name]).stem for name in ("inference_config", "inference_aac_model"))
    default_inference_tag = "_".join(filter(None, names)) + "_reward" * bool(options["reward_config"])
    settings = {name: options[name] for name in _AS_GIVEN} | {
        "tag": options["tag"] or default_tag,
        "test_sets": options["test_sets"].split(),
        "pretrain_sets": options["pretrain_sets"].split(),
        "ensemble_tags": members,
        "mixup_count": int(options["mixup_count"]),
        "max_bad_share": float(options["max_bad_share"]),
        **{
            name: options[name] == "true"
            for name in ("mixup_fluency", "score_valid", "retrieval", "compare_with_paper")
        },
        "llm": llm,
        "pretrain": pretrain,
        "finetune": finetune,
        "reward": _reward(options, finetune),
        "inference": build(InferenceConfig, *_layered(options, "inference")),
        "inference_tag": options["inference_tag"] or default_inference_tag,
        "metrics": resolve_names(options["metrics"].split()),
        "ngpu": int(options["ngpu"]),
    }
    experiment = build(Experiment, settings, "the options")
    for name in experiment.inference.rerank_conf:
        SCORERS.target(name)
    return variant_of(experiment, *options["variant"].split(":", 1)) if ":" in options["variant"] else experiment


def _later_phase(options: Mapping[str, str], kind: str) -> tuple[Conf, str]:
    changes, where = _layered(options, kind)
    if keys := [key for key in changes if str(key).startswith(_DESCRIBE_THE_MODEL)]:
        raise AacError(f"{where}: {keys[0]!r} describes the model, so it belongs in {options['aac_config']}")
    return changes, where


def _reward(options: Mapping[str, str], finetune: TrainConfig) -> TrainConfig | None:
    """Its config is laid over fine-tuning's, with the reward as one more loss term."""
    if not options["reward_config"]:
        if options["reward_args"]:
            raise AacError("--reward_args is laid over --reward_config, which is not given")
        return None
    changes, where = _later_phase(options, "reward")
    own: Conf = {"epoch_clips": None, "init_param": [], "start_from": None, "losses": {"reward": 1.0}}
    reward = TrainConfig.from_conf(merge(merge(finetune.to_conf(), own), changes), where)
    if reward.freeze_encoder and not finetune.freeze_encoder:
        raise AacError(f"{where}: an encoder that fine-tuning changed cannot be frozen again")
    return reward


def _default_tag(options: Mapping[str, str]) -> str:
    return Path(options["aac_config"]).stem.removeprefix("train_")


def _keeps_former(options: Mapping[str, str]) -> bool:
    """Whether the config has replaced another one, which this experiment was trained with. One that has not been
    trained yet does as its work folder's default experiment did."""
    confs = [read_train_conf(Path(options["aac_config"]), former) for former in (False, True)]
    if confs[0] == confs[1]:
        return False
    own = [options["tag"]] if options["tag"] else [_default_tag(options) + "_raw" * (options["feats_type"] == "raw")]
    folders = (
        Path(options["workdir"], "exp", tag, phase)
        for tag in (*own, options["pretrain_tag"], options["finetune_tag"], "train")
        for phase in ("pretrain", "finetune")
    )
    recorded = next(filter(None, map(read_record, folders)), None)
    if recorded is None:
        return False
    now, before = (config_record(TrainConfig.from_conf(conf, options["aac_config"]), []) for conf in confs)
    keys = now.keys() | before.keys()
    return sum(recorded.config.get(key) == before.get(key) for key in keys) > sum(
        recorded.config.get(key) == now.get(key) for key in keys
    )


def _layered(options: Mapping[str, str], kind: str, read: Callable[[Path], Conf] = read_config) -> tuple[Conf, str]:
    """`--<kind>_config` with `--<kind>_args` laid over it, and how messages name the two."""
    path, overrides = options[f"{kind}_config"], options[f"{kind}_args"]
    conf = merge(read(Path(path)), parse_overrides(overrides, f"--{kind}_args"))
    return conf, f"{path} with --{kind}_args" if overrides else path
