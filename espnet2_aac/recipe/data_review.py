"""The end of stage 3: what the results must say about the audio, such as that test clips were trained on."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from espnet2_aac.cache.results import Piece, Result
from espnet2_aac.data.atomic import write_text
from espnet2_aac.dumps.audio import FormattedAudio
from espnet2_aac.errors import listing
from espnet2_aac.recipe.experiment import Experiment

logger = logging.getLogger(__name__)

_FILE = "data_notes.txt"
_MOST_REMARKS = 3


@dataclass(frozen=True)
class DataReview(Result):
    """Stored, so that an experiment can still be scored once its training sets' dumps are deleted."""

    name = "data_notes"
    experiment: Experiment

    @property
    def folder(self) -> Path:
        return self.experiment.folder

    def is_current(self) -> bool:
        return read_data_notes(self.experiment) == self._notes

    def begin(self) -> list[Piece]:
        self.make([], "cpu")  # too little for a job
        return []

    def make(self, piece: Piece, device: str) -> None:
        for leak in self._leaks():
            logger.warning("%s", leak)
        write_text(self.folder / _FILE, "".join(f"{note}\n" for note in self._notes))

    @cached_property
    def _notes(self) -> list[str]:
        recorded = map(self.experiment.workspace.recorded, self.experiment.training_sets)
        return [*self._leaks(), *(remark for dump in recorded for remark in remarks_on(dump))]

    def _leaks(self) -> list[str]:
        """By the samples, so a copy under another name is found. Another excerpt or encoding of a recording is not."""
        experiment, leaks = self.experiment, []
        held_out = {experiment.valid_set: "validation"} | dict.fromkeys(experiment.test_sets, "test")
        for source in experiment.training_sets:
            heard = {clip.digest for clip in experiment.workspace.recorded(source).clips.values()}
            for name, role in held_out.items():
                clips = (dump := experiment.workspace.recorded(name)).clips
                if name == source:
                    leaks.append(f"The {role} set {name} is trained on, so its scores are not honest.")
                elif shared := [key for key, clip in clips.items() if clip.digest in heard]:
                    leaks.append(
                        f"{len(shared):,} of the {len(clips):,} clips of the {role} set {name} have the same "
                        f"{dump.content} as clips of {source}, which is trained on ({listing(shared, 3)})."
                    )
        return leaks


def remarks_on(dump: FormattedAudio) -> list[str]:
    remarks = [" ".join(remark.split()) for remark in dump.remarks]
    more = len(remarks) - _MOST_REMARKS
    return remarks[:_MOST_REMARKS] + [f"Stage 3 warned of {more:,} more clips of {dump.folder.name}."] * (more > 0)


def read_data_notes(experiment: Experiment) -> list[str]:
    path = experiment.folder / _FILE
    return path.read_text("utf-8", "replace").splitlines() if experiment.trains and path.exists() else []
