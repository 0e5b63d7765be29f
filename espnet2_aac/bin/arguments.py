"""The audio that a command line names: files, folders, standard input, and Kaldi's `wav.scp`.

The options that choose a model and how it decodes, for every command that uses one.
"""

import argparse
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from espnet2_aac.audio.containers import STANDARD_INPUT
from espnet2_aac.config.model import RELEASED_MODEL
from espnet2_aac.data.audio_files import search_folder
from espnet2_aac.data.datadir import Clip, read_data_dir
from espnet2_aac.errors import AacError, listing

if TYPE_CHECKING:
    from espnet2_aac.audio.windows import Window
    from espnet2_aac.inference.captioner import Captioner

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)  # a file that is named twice is two inputs
class Input:
    label: str  # the path as it was given, or the id in a wav.scp
    name: str  # as a table of references has it: within its folder
    id: str  # without a suffix
    clip: Clip | None = None  # from a wav.scp

    def windows(self, max_seconds: float) -> Iterator["Window"]:
        from espnet2_aac.audio.windows import audio_windows

        return audio_windows(self.clip or self.label, max_seconds)


def find_inputs(argument: str) -> list[Input]:
    """At least one."""
    path = Path(argument)
    if argument != STANDARD_INPUT and not os.path.exists(argument):
        raise AacError(f"{argument}: no such file or folder")
    if argument != STANDARD_INPUT and path.is_dir():
        return _in_folder(argument)
    if path.name == "wav.scp":
        clips = read_data_dir(path.parent)
        if clips[0].no_audio:
            raise AacError(clips[0].no_audio)
        return [Input(clip.id, clip.name, clip.id, clip) for clip in clips]
    if path.suffix == ".scp":
        raise AacError(f"{argument}: a list of audio files must have the name wav.scp")
    return [Input(argument, path.name, path.stem)]


def _in_folder(argument: str) -> list[Input]:
    found, others = search_folder(folder := Path(argument))
    if others:
        names = listing((other.name for other in others), 3)
        logger.info("%s: passed over %d file(s) without a suffix of audio: %s", argument, len(others), names)
    if not found:
        listed = f"; to use its list, name {folder / 'wav.scp'}" if folder / "wav.scp" in others else ""
        raise AacError(f"{argument}: no audio or video file in this folder{listed}")
    within = [path.relative_to(folder) for path in found]
    return [Input(str(folder / name), str(name), str(name.with_suffix(""))) for name in within]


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
    from espnet2_aac.inference.captioner import Captioner  # late, so that --help does not wait for torch

    options = {key: value for key, value in vars(args).items() if key in _KEYWORDS}
    return Captioner.from_pretrained([args.model, *args.ensemble], **options)
