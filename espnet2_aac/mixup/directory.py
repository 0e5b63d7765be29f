"""Reads and writes sets of mix-ups: our own directories, and the 50,000 of Clotho that the paper's authors published.

A mix-up directory is a data directory that names pairs of another set's clips in place of audio files.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from espnet2_aac.data import formats
from espnet2_aac.data.atomic import write_text
from espnet2_aac.data.audio_files import NameIndex
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.data.datadir import Clip, write_notes, write_table
from espnet2_aac.data.formats import parse_json
from espnet2_aac.data.tables import read_text
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained import Asset
from espnet2_aac.pretrained.hub import fetch, hub_asset
from espnet2_aac.pretrained.hub_layouts import Selection

MIXUPS_FILE = "mixups.jsonl"
_SOURCE_FILE = "source_set"

_DATA_SET = "slseanwu/clotho-chatgpt-mixup-50K"
_FILE = "clotho_development_chatgpt_mixups.json"
_REJECTED_FILE = "clotho_development_chatgpt_mixups_err.json"
_MAX_WORDS = 80  # more may not fit the decoder's 128 positions


@dataclass(frozen=True)
class Mixup:
    """A caption for the mixture of two clips."""

    id: str  # a mixture with several captions has several lines
    caption: str
    clips: tuple[str, str]  # ids in the source set


def write_mixup_dir(folder: Path, source_set: str, mixups: Sequence[Mixup], notes: Iterable[str]) -> None:
    """Write a directory of mix-ups whose clips are those of the set named `source_set`."""
    write_text(folder / _SOURCE_FILE, f"{source_set}\n")
    write_table(folder / "captions", ((mixup.id, mixup.caption) for mixup in mixups))
    write_notes(folder, notes)
    formats.save_lines("mixups", folder / MIXUPS_FILE, map(asdict, mixups))


def shared_name(name: str) -> str:
    """Return the name under which mix-up sets of one kind share their dumps: `mixup_rule` for `mixup_rule-<hash>`."""
    return re.sub(r"^(mixup_[a-z]+)-[0-9a-f]{8}$", r"\1", name)


def is_mixup_dir(folder: Path) -> bool:
    """Say whether a data directory holds mix-ups rather than audio files."""
    return (folder / MIXUPS_FILE).is_file() and (folder / _SOURCE_FILE).is_file()


def read_source_set(folder: Path) -> str:
    """Return the name of the set whose clips a mix-up directory mixes."""
    return (folder / _SOURCE_FILE).read_text("utf-8").strip()


def read_mixups(path: Path) -> list[Mixup]:
    """Read the mix-ups of a `mixups.jsonl`, and refuse a damaged file."""
    try:
        return [Mixup(line["id"], line["caption"], tuple(line["clips"])) for line in formats.load_lines("mixups", path)]
    except (KeyError, TypeError, formats.Damaged) as error:
        raise AacError(f"{path}: damaged; delete it and run stage 6 again") from error


def published_assets(source: str) -> list[Asset]:
    """Declare the download of the published mix-ups if `source` is `downloads`, for stage 1."""
    if source != "downloads":
        return []
    asset = hub_asset(_DATA_SET, _layout, "dataset")
    return [replace(asset, missing_bytes=partial(_with_advice, asset.missing_bytes))]


def locate_published(source: str) -> Path:
    """Return the path of the published mix-ups. `source` is that file, its folder, or `downloads` to fetch it."""
    path = _with_advice(partial(fetch, _DATA_SET, _layout, "dataset")) if source == "downloads" else Path(source)
    path = path / _FILE if path.is_dir() else path
    if not path.is_file():
        raise AacError(f"{path}: no such file. CLOTHO_MIXUPS names {_FILE}, or is 'downloads'")
    return path


def locate_rejected(published: Path) -> Path | None:
    """Return the path of the authors' list of rejected captions, if it lies beside the published mix-ups."""
    return path if (path := published.with_name(_REJECTED_FILE)).is_file() else None


def read_published(path: Path, clips: Sequence[Clip]) -> tuple[list[Mixup], Counter[str]]:
    """Read the published mix-ups that combine two of these clips.

    Returns:
        The mix-ups, and how many captions were left out for each reason.

    Raises:
        AacError: if the file has another format, or none of its mix-ups is usable.
    """
    content = parse_json(read_text(path), path)
    entries = content.get("dataset") if isinstance(content, dict) else None
    if not isinstance(entries, list):
        raise AacError(f"{path}: not the published mix-ups: it has no list under 'dataset'")
    rejected = _read_rejected(listed) if (listed := locate_rejected(path)) else set()
    ids = {clip.name: clip.id for clip in clips}
    names = NameIndex(ids)
    mixups, left_out = [], Counter[str]()
    for number, entry in enumerate(entries):
        match entry:  # joined by name: the base of the indices in `selected_pair` is undocumented
            case {"audio_files": [str(first), str(second)], "chatgpt_mixups": [*captions]}:
                pair = (ids.get(names.find(first) or ""), ids.get(names.find(second) or ""))
            case _:
                raise AacError(f"{path}: entry {number} needs two 'audio_files' and a list 'chatgpt_mixups'")
        for place, caption in enumerate(normalize_caption(str(caption or "")) for caption in captions):
            if (number, place) in rejected:
                left_out["were rejected by the authors"] += 1
            elif pair[0] is None or pair[1] is None:
                left_out["name a clip outside the training set"] += 1
            elif not 0 < len(caption.split()) <= _MAX_WORDS:
                left_out[f"are empty or over {_MAX_WORDS} words"] += 1
            else:
                mixups.append(Mixup(f"mix-{number:06d}", caption, (pair[0], pair[1])))
    if not mixups:
        raise AacError(f"{path}: none of its {len(entries)} entries mixes two clips of the training set")
    return mixups, left_out


def _read_rejected(path: Path) -> set[tuple[int, int]]:
    """Read the authors' rejected captions, each as the index of an entry and of a caption in it."""
    content, rejected = parse_json(read_text(path), path), set()
    if not isinstance(content, list):
        raise AacError(f"{path}: not the authors' rejected mix-ups: it is not a list")
    for number, item in enumerate(content):
        match item:
            case {"idx": [int(entry), int(caption)]}:
                rejected.add((entry, caption))
            case _:
                raise AacError(f"{path}: item {number} needs 'idx', with the numbers of an entry and of its caption")
    return rejected


def _layout(files: Selection) -> None:
    """Pick the published mix-ups and the list of rejected ones from the hub."""
    files.need(_FILE)
    files.optional(_REJECTED_FILE)


def _with_advice[T](ask_hub: Callable[[], T]) -> T:
    """Call `ask_hub`, and add to its error how to do without the hub."""
    try:
        return ask_hub()
    except AacError as error:
        raise AacError(f"{error} in CLOTHO_MIXUPS; or use --mixup_source rule") from error
