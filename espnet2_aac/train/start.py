"""Starting from a trained model, which must be the very model that the config describes."""

import inspect
from dataclasses import asdict

from espnet2_aac.config import Conf, flatten
from espnet2_aac.errors import AacError
from espnet2_aac.features.pretrained import Pretrained
from espnet2_aac.model import POSTENCODERS
from espnet2_aac.settings.model import Architecture
from espnet2_aac.store.load import load_model
from espnet2_aac.store.trained import TrainedModel


def load_start(source: str, pretrained: Pretrained) -> TrainedModel:
    """Refuses also what tensor shapes do not show, such as other heads, another stride or another encoder."""
    config = pretrained.config
    trained = load_model(source, allow_import=config.component_names)
    theirs, ours = _shape(trained.card.architecture), _shape(pretrained.architecture)
    if misfits := [
        f"{key}: {value} (the config: {ours.get(key)})" for key, value in theirs.items() if ours.get(key) != value
    ]:
        raise AacError(f"{source}: does not fit the config. It has " + "; ".join(misfits))
    same_network = (trained.card.encoder.name, trained.card.encoder.conf) == (config.encoder, pretrained.encoder.conf)
    if trained.card.encoder.digest != pretrained.encoder.digest and (config.freeze_encoder or not same_network):
        raise AacError(
            f"{source}: was trained on the features of another encoder, or of other weights, than the config's "
            f"({config.encoder} {config.encoder_conf}). Set encoder and encoder_conf to the model's own; "
            "if its encoder was trained too, also set freeze_encoder: false"
        )
    if trained.tokenizer.vocabulary() != pretrained.load_tokenizer().vocabulary():
        raise AacError(f"{source}: has another vocabulary than the config's tokenizer, {config.tokenizer}")
    return trained


def _shape(architecture: Architecture) -> Conf:
    """Every setting that the weights depend on, with defaults filled in."""
    parameters = inspect.signature(POSTENCODERS.get_class(architecture.postencoder)).parameters.values()
    conf = asdict(architecture)
    conf["postencoder_conf"] = {p.name: p.default for p in parameters if p.default is not p.empty} | conf[
        "postencoder_conf"
    ]
    conf["model_conf"]["downsample_kernel"] = architecture.model_conf.kernel
    return {key: value for key, value in flatten(conf).items() if not key.endswith("dropout")}
