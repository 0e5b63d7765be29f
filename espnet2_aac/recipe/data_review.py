"""Finds what the results must say about the data, above all that scored clips also trained or chose the model.

Clips are compared by their samples, so a copy under another name is found. Another excerpt or encoding is not.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from espnet2_aac.cache.keys import digest
from espnet2_aac.cache.results import Piece, WholeResult
from espnet2_aac.cache.stamps import Stamp
from espnet2_aac.data.atomic import write_text
from espnet2_aac.dumps.audio import FormattedAudio
from espnet2_aac.dumps.workspace import Workspace
from espnet2_aac.errors import AacError, listing
from espnet2_aac.model_io.card import SeenSet
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.model_source import ModelSource

logger = logging.getLogger(__name__)

_NOTES_FILE = "data_notes.txt"
_MOST_REMARKS = 3
_USES = {"training": "trained the model", "validation": "chose the model"}


@dataclass(frozen=True)
class DataReview(WholeResult):
    """The end of stage 3, which warns of leaks before any training and stores its remarks on the training audio.

    They are stored so that an experiment can still be scored once its training sets' dumps are deleted.
    """

    name, stage = "data_notes", 3
    experiment: Experiment

    @cached_property
    def stamp(self) -> Stamp:
        return Stamp(self.experiment.folder, self.name, digest(self._leaks, self._remarks), (_NOTES_FILE,))

    def begin(self) -> list[Piece]:
        self.make([], "cpu")  # too little for a job
        return []

    def write(self, device: str) -> None:
        for leak in self._leaks:
            logger.warning("%s", leak)
        write_text(self.folder / _NOTES_FILE, "".join(f"{remark}\n" for remark in self._remarks))

    @cached_property
    def _remarks(self) -> list[str]:
        dumps = map(self.experiment.workspace.recorded, self.experiment.training_sets)
        return [remark for dump in dumps for remark in remarks_on(dump)]

    @cached_property
    def _leaks(self) -> list[str]:
        experiment, workspace = self.experiment, self.experiment.workspace
        trained = [workspace.seen_set(name, "training") for name in experiment.training_sets]
        chosen = workspace.seen_set(experiment.valid_set, "validation")
        leaks = [*overlaps(workspace, trained, experiment.valid_set)]
        return leaks + [leak for name in experiment.test_sets for leak in overlaps(workspace, [*trained, chosen], name)]


def seen_by_member(source: ModelSource) -> dict[str, list[SeenSet]]:
    """Return the sets that trained or chose each member, by the prefix that names the member in a sentence."""
    experiment, found = source.experiment, {}
    for model in source.models:
        for member in model.members:
            seen, rate = list(member.card.seen), member.card.encoder.sample_rate
            uses = [(name, "training") for name in model.experiment.training_sets]
            uses += [(model.experiment.valid_set, "validation")] if model.experiment.trains else []
            if not any(known.digests for known in seen):  # its experiment knows what its card does not record
                seen += [SeenSet(name, role, rate) for name, role in uses]  # type: ignore[arg-type]
            if experiment.tunes_reranking:
                seen.append(SeenSet(experiment.valid_set, "validation", rate))
            found[f"{member.name}: " if len(source.members) > 1 else ""] = seen
    return found


def overlaps(workspace: Workspace, seen: Iterable[SeenSet], scored_set: str) -> Iterator[str]:
    """Yield a sentence for each set that a model has seen and that shares clips with the set that scores it."""
    for source in seen:
        shared, clips = _shared_clips(workspace, source, scored_set), len(workspace.clips(scored_set))
        if source.name == scored_set and (shared is None or len(shared) == clips):
            yield f"The set {scored_set} {_USES[source.role]}, so scores on it are too high."
        elif shared:
            content = "audio" if source.sample_rate else "features"
            yield (
                f"{len(shared):,} of the {clips:,} clips of {scored_set} have the same {content} as clips of "
                f"{source.name}, which {_USES[source.role]} ({listing(shared, 3)})."
            )


def unchecked_sets(workspace: Workspace, seen: Iterable[SeenSet], scored_set: str) -> list[str]:
    """List the sets that a model has seen and that cannot be compared with the set that scores it."""
    unknown = (source.name for source in seen if _shared_clips(workspace, source, scored_set) is None)
    return [name for name in dict.fromkeys(unknown) if name != scored_set]


def remarks_on(dump: FormattedAudio) -> list[str]:
    """Return the first few of stage 3's remarks on a set's audio, and the number of the others."""
    remarks = [" ".join(remark.split()) for remark in dump.remarks]
    if (more := len(remarks) - _MOST_REMARKS) > 0:
        return [*remarks[:_MOST_REMARKS], f"Stage 3 warned of {more:,} more clips of {dump.folder.name}."]
    return remarks


def read_data_notes(experiment: Experiment) -> list[str]:
    """Return the remarks that `DataReview` stored for an experiment that is trained here."""
    path = experiment.folder / _NOTES_FILE
    return path.read_text("utf-8", "replace").splitlines() if experiment.trains and path.exists() else []


def _shared_clips(workspace: Workspace, source: SeenSet, scored_set: str) -> list[str] | None:
    """List the ids of the scored clips that `source` holds too, or return None if that cannot be told.

    Where a model does not record a set's clips, the set of that name in this work folder stands in for it.
    """
    with suppress(AacError):
        if source.digests is None:
            source = workspace.seen_set(source.name, source.role, source.sample_rate)
        digests = set(str(source.digests).split())
        clips = workspace.recorded(scored_set, source.sample_rate).clips
        return [key for key, clip in clips.items() if clip.digest in digests]
    with suppress(AacError):  # that set has not been dumped here, so only the same files can be found
        places = {(clip.path.resolve(), clip.offset, clip.span) for clip in workspace.clips(source.name)}
        return [c.id for c in workspace.clips(scored_set) if (c.path.resolve(), c.offset, c.span) in places]
    return None
