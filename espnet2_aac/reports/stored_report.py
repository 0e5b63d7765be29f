"""`espnet2-aac report`: the page of a decoding that is already scored, alone or beside another."""

from pathlib import Path

from espnet2_aac.decode.hypothesis import read_nbest
from espnet2_aac.errors import AacError, listing
from espnet2_aac.metrics.statistics import difference
from espnet2_aac.reports.compare import read_runs
from espnet2_aac.reports.report import Baseline, Lists, write_report
from espnet2_aac.reports.settings import differing, worded
from espnet2_aac.reports.stored import StoredDecoding, find_decodings, require_pairable


def write_stored_report(path: Path, folder: Path, baseline_folder: Path | None, copy_audio: bool) -> None:
    decoding = _only_decoding(folder)
    clips, notes, baseline = list(decoding.captioned), decoding.scores["system"]["departures"], None
    audio = not clips[0].no_audio
    if copy_audio and not audio:
        raise AacError(f"{decoding.data}: has features but no audio, so there is none to copy")

    if baseline_folder is None:
        title = read_runs([decoding])[0].name
    else:
        require_pairable(decoding, other := _only_decoding(baseline_folder, decoding.set))
        first, second = read_runs([decoding, other])
        title = f"{first.name} (system) against {second.name} (baseline)"
        differences = {
            name: difference(decoding.metric(name), other.metric(name), len(clips))
            for name in decoding.metric_names
            if name in other.metric_names
        }
        baseline = Baseline(_lists(other), other.scores, differences)
        theirs, (ours, _) = differing([first.settings, second.settings], second.settings)
        notes = [
            *([f"The system has {worded(ours)}. The baseline has {worded(theirs)}."] if ours else []),
            *(f"System: {note}" for note in notes),
            *(f"Baseline: {note}" for note in other.scores["system"]["departures"]),
        ]
    write_report(
        path,
        f"{title}: {decoding.set}",
        clips,
        _lists(decoding),
        decoding.scores,
        notes,
        None,
        audio=audio,
        notes_heading="Notes",
        baseline=baseline,
        copy_audio=copy_audio,
    )


def _only_decoding(folder: Path, preferred_set: str | None = None) -> StoredDecoding:
    found = find_decodings(folder)
    found = [decoding for decoding in found if decoding.set == preferred_set] or found
    if len(found) > 1:
        raise AacError(f"{folder}: holds {len(found)} decodings. Name one: {listing(str(d.folder) for d in found)}")
    return found[0]


def _lists(decoding: StoredDecoding) -> Lists:
    stored = read_nbest(path := decoding.folder / "ranked.jsonl")
    for clip, caption in decoding.captioned.items():
        if clip.id not in stored or stored[clip.id].hypotheses[0].text.split() != caption.split():
            raise AacError(f"{path}: does not rank the caption of {clip.name!r} first. Run stages 11 and 12 again")
    return [stored[clip.id].hypotheses for clip in decoding.captioned]
