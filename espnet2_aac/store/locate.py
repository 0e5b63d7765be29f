"""From what a user names as a model to its file of weights, without loading anything."""

from pathlib import Path

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.assets import Asset
from espnet2_aac.fileio.fingerprint import file_digest
from espnet2_aac.fileio.hub import fetch, hub_asset
from espnet2_aac.fileio.hub_layouts import Selection
from espnet2_aac.settings.model import RELEASE_FILES
from espnet2_aac.store.card import CARD_FILE, read_card

PACKED_FILE = "model.zip"


def _layout(files: Selection) -> None:
    files.need(PACKED_FILE, RELEASE_FILES)


def model_asset(source: str) -> Asset:
    return hub_asset(source, _layout)


def locate_model(source: str | Path) -> Path:
    """A zip, the weights in a training folder, or the release's `pytorch_model.bin`."""
    path = fetch(str(source), _layout)
    if path.is_file():
        if path.suffix == ".pth" and not (path.parent / CARD_FILE).is_file():
            raise AacError(f"{path}: a checkpoint needs the {CARD_FILE} of its training folder beside it")
        return path
    for folder in path, path / "reward", path / "finetune", path / "imported":
        if (folder / CARD_FILE).is_file():
            if not (weights := folder / read_card(folder).weights).is_file():
                raise AacError(f"{weights}: no such file; has training finished an epoch?")
            return weights
    if (path / PACKED_FILE).is_file():
        return path / PACKED_FILE
    if all((path / name).is_file() for name in RELEASE_FILES):
        return path / RELEASE_FILES[1]
    raise AacError(
        f"{source}: holds no model: neither finetune/{CARD_FILE}, as after stage 9, "
        f"nor {PACKED_FILE}, as after stage 13, which an ensemble needs, "
        f"nor {' and '.join(RELEASE_FILES)}, as in the authors' release"
    )


def model_digest(source: str) -> str:
    """Of the weights, so that it holds when a model is moved or its folder gains other files."""
    return file_digest(locate_model(source))
