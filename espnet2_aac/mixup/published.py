"""The 50,000 ChatGPT mix-ups of Clotho's development split that the authors published."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.assets import Asset
from espnet2_aac.fileio.datadir import Clip
from espnet2_aac.fileio.formats import parse_json
from espnet2_aac.fileio.hub import fetch, hub_asset
from espnet2_aac.fileio.hub_layouts import Selection
from espnet2_aac.fileio.names import NameIndex
from espnet2_aac.fileio.tables import read_text
from espnet2_aac.mixup.directory import Mixup
from espnet2_aac.text import normalize_caption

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
