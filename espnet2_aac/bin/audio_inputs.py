"""The audio that a command line names: files, folders, standard input, and Kaldi's `wav.scp`."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from espnet2_aac.errors import AacError, listing
from espnet2_aac.fileio.containers import FORMAT_NAMES
from espnet2_aac.fileio.datadir import Clip, read_data_dir
from espnet2_aac.fileio.folders import search_folder
from espnet2_aac.fileio.sources import STANDARD_INPUT

if TYPE_CHECKING:
    from espnet2_aac.fileio.windows import Window

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)  # a file that is named twice is two inputs
class Input:
    label: str  # the path as it was given, or the id in a wav.scp
    name: str  # as a table of references has it: within its folder
    id: str  # without a suffix
    clip: Clip | None = None  # from a wav.scp

    def windows(self, max_seconds: float) -> Iterator["Window"]:
        from espnet2_aac.fileio.windows import audio_windows, clip_windows

        return clip_windows(self.clip, max_seconds) if self.clip else audio_windows(self.label, max_seconds)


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
        raise AacError(f"{argument}: no {FORMAT_NAMES} file in this folder{listed}")
    within = [path.relative_to(folder) for path in found]
    return [Input(str(folder / name), str(name), str(name.with_suffix(""))) for name in within]
