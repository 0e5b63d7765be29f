"""The options that choose a model and how it decodes, for every command that uses one."""

import argparse
from typing import TYPE_CHECKING

from espnet2_aac.settings.model import RELEASED_MODEL

if TYPE_CHECKING:
    from espnet2_aac.captioner import Captioner

_KEYWORDS = ("method", "embedder", "fluency", "seed", "precision", "device", "allow_import")  # of `from_pretrained`


def add_model_options(parser: argparse.ArgumentParser, *, decoding: bool = True) -> None:
    """`decoding` is False for a command that writes no captions."""
    group = parser.add_argument_group("the model")
    group.add_argument(
        "--model", default=RELEASED_MODEL, help="a packed zip, an experiment folder or a hub id (default: %(default)s)"
    )
    group.add_argument(
        "--ensemble", action="append", default=[], metavar="MODEL", help="another model to use with it; repeatable"
    )
    group.add_argument("--embedder", metavar="NAME", help="of captions, in place of the model's own")
    if decoding:
        group.add_argument("--method", choices=("sample", "beam"), help="default: as packed, else sample")
        group.add_argument("--no-fluency", dest="fluency", action="store_false", default=None, help="no fluency filter")
        group.add_argument("--seed", type=int, help="for sampling (default: as packed, else 0)")
    group.add_argument("--precision", choices=("fp32", "bf16", "int8"), help="default: as packed, else fp32")
    group.add_argument("--device", help="default: a GPU if there is one")
    group.add_argument("--allow-import", action="store_true", help="let the model import module:Class names")


def load_captioner(args: argparse.Namespace) -> "Captioner":
    from espnet2_aac.captioner import Captioner  # late, so that --help does not wait for torch

    options = {key: value for key, value in vars(args).items() if key in _KEYWORDS}
    return Captioner.from_pretrained([args.model, *args.ensemble], **options)
