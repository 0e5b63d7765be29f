"""Weights that training starts from: a whole model that the config describes, or named parts of any other."""

from dataclasses import asdict

from torch import nn

from espnet2_aac.config import Conf, flatten
from espnet2_aac.config.model import Architecture
from espnet2_aac.config.training import InitParam, TrainConfig
from espnet2_aac.dumps.workspace import Workspace
from espnet2_aac.errors import AacError, closest
from espnet2_aac.model import DECODERS, POSTENCODERS
from espnet2_aac.model_io.load import load_model
from espnet2_aac.model_io.trained import TrainedModel
from espnet2_aac.pretrained.weights import State, require_fit


def load_start(source: str, workspace: Workspace, config: TrainConfig) -> TrainedModel:
    """Refuses also what tensor shapes do not show, such as other heads, another stride or another encoder."""
    trained, encoder = load_model(source, allow_import=config.component_names), workspace.encoder.card
    theirs, ours = _shape(trained.card.architecture), _shape(workspace.architecture)
    if misfits := _misfits(theirs, ours):
        raise AacError(f"{source}: does not fit the config. It has {misfits}")
    same_network = (trained.card.encoder.name, trained.card.encoder.conf) == (config.encoder, encoder.conf)
    if trained.card.encoder.digest != encoder.digest and (config.freeze_encoder or not same_network):
        raise AacError(
            f"{source}: was trained on the features of another encoder, or of other weights, than the config's "
            f"({config.encoder} {config.encoder_conf}). Set encoder and encoder_conf to the model's own; "
            "if its encoder was trained too, also set freeze_encoder: false"
        )
    _require_same_vocabulary(source, trained, workspace)
    return trained


def load_part(model: nn.Module, part: InitParam, workspace: Workspace, config: TrainConfig) -> None:
    """Into the `model` that is trained, whose names begin with `model.` or `encoder.`. Every tensor must fit."""
    where, trained = f"init_param {part.text}", load_model(part.model, allow_import=config.component_names)
    stored = trained.model.state_dict(prefix="model.") | trained.encoder.state_dict(prefix="encoder.")
    own = model.state_dict()
    for name, state, whose in (part.source, stored, part.model), (part.target, own, "the model that is trained"):
        if not _under(state, name):
            hint = (
                "; a frozen encoder is no part of it" if name.startswith("encoder") else closest(name, _modules(state))
            )
            raise AacError(f"{where}: {whose} has no part {name!r}{hint}")
    for name in part.excluded:
        if not _under(_under(stored, part.source), name):
            raise AacError(f"{where}: {name!r}, which is to be left out, is no part of {part.source!r}")

    def moved(name: str) -> str:
        return part.target + name.removeprefix(part.source)

    loaded = {moved(key): value for key, value in _without(_under(stored, part.source), part.excluded).items()}
    require_fit(_without(_under(own, part.target), tuple(map(moved, part.excluded))), loaded, where)
    theirs, ours = _shape(trained.card.architecture), _shape(workspace.architecture)
    for kind in "postencoder", "decoder":  # shapes do not show the number of heads
        heads = {key: value for key, value in theirs.items() if key == f"{kind}_conf.heads"}
        if any("attn" in key for key in _under(loaded, f"model.{kind}")) and (misfit := _misfits(heads, ours)):
            raise AacError(f"{where}: does not fit the config. It has {misfit}")
    if any(workspace.architecture.vocab_size in value.shape for value in _under(loaded, "model.decoder").values()):
        _require_same_vocabulary(where, trained, workspace)
    model.load_state_dict(own | loaded)


def _under(state: State, name: str) -> State:
    return {key: value for key, value in state.items() if f"{key}.".startswith(f"{name}.")}


def _without(state: State, names: tuple[str, ...]) -> State:
    return {key: value for key, value in state.items() if not f"{key}.".startswith(tuple(f"{n}." for n in names))}


def _modules(state: State) -> set[str]:
    return {".".join(key.split(".")[:depth]) for key in state for depth in range(1, key.count(".") + 1)}


def _require_same_vocabulary(where: str, trained: TrainedModel, workspace: Workspace) -> None:
    if trained.tokenizer.vocabulary() != workspace.tokenizer.load().vocabulary():
        raise AacError(f"{where}: has another vocabulary than the config's tokenizer, {workspace.config.tokenizer}")


def _misfits(theirs: Conf, ours: Conf) -> str:
    return "; ".join(
        f"{key}: {value} (the config: {ours.get(key)})" for key, value in theirs.items() if ours.get(key) != value
    )


def _shape(architecture: Architecture) -> Conf:
    """Every setting that the weights depend on, with defaults filled in."""
    conf = asdict(architecture)
    fusion = conf.pop("fusion") or {"name": None}
    conf["fusion"], conf["fusion_conf"], conf["stream_sizes"] = map(fusion.get, ("name", "conf", "sizes"))
    for registry in POSTENCODERS, DECODERS:
        conf[registry.conf_key] = registry.defaults(conf[registry.kind]) | conf[registry.conf_key]
    conf["model_conf"]["downsample_kernel"] = architecture.model_conf.kernel
    return {key: value for key, value in flatten(conf).items() if not key.endswith("dropout")}
