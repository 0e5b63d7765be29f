"""A set of mix-ups on disk: a data directory that names pairs of clips where others name audio files.

The 50,000 ChatGPT mix-ups of Clotho's development split that the authors published.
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


@dataclass(frozen=True)
class Mixup:
    id: str  # a mixture with several captions has several lines
    caption: str
    clips: tuple[str, str]  # ids in the source set


def write_mixup_dir(folder: Path, source_set: str, mixups: Sequence[Mixup], notes: Iterable[str]) -> None:
    write_text(folder / _SOURCE_FILE, f"{source_set}\n")
    write_table(folder / "captions", ((mixup.id, mixup.caption) for mixup in mixups))
    write_notes(folder, notes)
    formats.save_lines("mixups", folder / MIXUPS_FILE, map(asdict, mixups))


def shared_name(name: str) -> str:
    """`mixup_rule` for `mixup_rule-<hash>`. The sets of one source share their dumps' shards."""
    return re.sub(r"^(mixup_[a-z]+)-[0-9a-f]{8}$", r"\1", name)


def is_mixup_dir(folder: Path) -> bool:
    return (folder / MIXUPS_FILE).is_file() and (folder / _SOURCE_FILE).is_file()


def read_source_set(folder: Path) -> str:
    return (folder / _SOURCE_FILE).read_text("utf-8").strip()


def read_mixups(path: Path) -> list[Mixup]:
    try:
        return [Mixup(line["id"], line["caption"], tuple(line["clips"])) for line in formats.load_lines("mixups", path)]
    except (KeyError, TypeError, formats.Damaged) as error:
        raise AacError(f"{path}: damaged; delete it and run stage 6 again") from error


_DATA_SET = "slseanwu/clotho-chatgpt-mixup-50K"
_FILE = "clotho_development_chatgpt_mixups.json"
_REJECTED_FILE = "clotho_development_chatgpt_mixups_err.json"
_MAX_WORDS = 80  # more may not fit the decoder's 128 positions


def _layout(files: Selection) -> None:
    files.need(_FILE)
    files.optional(_REJECTED_FILE)


def _with_way_out[T](ask_hub: Callable[[], T]) -> T:
    try:
        return ask_hub()
    except AacError as error:
        raise AacError(f"{error} in CLOTHO_MIXUPS; or use --mixup_source rule") from error


def published_assets(source: str) -> list[Asset]:
    if source != "downloads":
        return []
    asset = hub_asset(_DATA_SET, _layout, "dataset")
    return [replace(asset, missing_bytes=partial(_with_way_out, asset.missing_bytes))]


def locate_published(source: str) -> Path:
    """`source` is the file, its folder, or `downloads`."""
    path = _with_way_out(partial(fetch, _DATA_SET, _layout, "dataset")) if source == "downloads" else Path(source)
    path = path / _FILE if path.is_dir() else path
    if not path.is_file():
        raise AacError(f"{path}: no such file. CLOTHO_MIXUPS names {_FILE}, or is 'downloads'")
    return path


def locate_rejected(published: Path) -> Path | None:
    """The authors' list of the captions that they left out, if it lies beside the published file."""
    return path if (path := published.with_name(_REJECTED_FILE)).is_file() else None


def _read_rejected(path: Path) -> set[tuple[int, int]]:
    """Each is the place of an entry, and of a caption in it, counted from 0."""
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


def read_published(path: Path, clips: Sequence[Clip]) -> tuple[list[Mixup], Counter[str]]:
    """The mix-ups of these clips, and how many captions were left out for each reason."""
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
