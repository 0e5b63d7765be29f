"""FENSE's fluency detector (Zhou et al., 2022), which mix-ups, reranking and scoring use."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from espnet2_aac.config.inference import FLUENCY_DETECTOR
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.pretrained import Asset, hub_layouts
from espnet2_aac.pretrained.hub import fetch, is_here, load_tokenizer

_RELEASES = "https://github.com/blmoistawinde/fense/releases/download/V0.1"
_SHA256 = {
    "echecker_clotho_audiocaps_base": "1a719f090af70614bbdb9f9437530b7e133c48cfa4a58d964de0d47fc974a2fa",
    "echecker_clotho_audiocaps_tiny": "90ed0ac5033ec497ec66d4f68588053813e085671136dae312097c96c504f673",
}
_OUTPUTS = 6  # five kinds of error, then "any error"


def detector_path(name: str = FLUENCY_DETECTOR) -> Path:
    """Return the path of a detector's checkpoint. A published one lies where aac-metrics keeps it.

    Any other name is taken as a path.
    """
    if name not in _SHA256:
        return Path(name).expanduser()
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    default = Path(os.environ.get("TORCH_HOME", cache / "torch")) / "hub" / "fense_data"
    return Path(os.environ.get("FENSE_DATA", default)).expanduser() / f"{name}.ckpt"


def detector_asset(name: str = FLUENCY_DETECTOR) -> Asset:
    """Describe the download of a detector's checkpoint.

    BERT's config and tokenizer are named inside the checkpoint, and are fetched when it is loaded.
    """

    def missing_bytes() -> int:
        """Return the size of the detector's download, or 0 if nothing has to be downloaded."""
        from espnet2_aac.pretrained.download import remote_size

        if detector_path(name).is_file() or name not in _SHA256:
            return 0
        with _download_url(name) as url:
            return max(1, remote_size(url))

    return Asset(name, detector_path(name).parent, missing_bytes, partial(fetch_detector, name))


def fetch_detector(name: str = FLUENCY_DETECTOR) -> Path:
    """Download a published detector unless it is here already, and return its path."""
    from espnet2_aac.pretrained.download import Remote, download

    path = detector_path(name)
    if path.is_file() or name not in _SHA256:
        return path
    with _download_url(name) as url:
        return download(Remote(url, f"sha256:{_SHA256[name]}"), path)


class FluencyDetector:
    """Tells whether captions are fluent, and remembers each answer.

    Args:
        name: A published detector, or the path of a checkpoint in FENSE's format.
        device: The device to run it on.

    Raises:
        AacError: The checkpoint cannot be fetched, or is no FENSE detector.
    """

    def __init__(self, name: str = FLUENCY_DETECTOR, device: str = "cpu") -> None:
        path = fetch_detector(name)

        from transformers import AutoConfig

        from espnet2_aac.pretrained.weights import BlankParameters, load_strictly, load_torch_file

        content = load_torch_file(path)
        if not {"model_type", "state_dict"} <= content.keys() or content.get("num_classes") != _OUTPUTS:
            raise AacError(f"{path}: not a FENSE detector: expected model_type, state_dict and 6 classes")
        encoder = _fetch_bert_files(content["model_type"])
        self._tokenizer = load_tokenizer(encoder, content["model_type"])
        try:
            with BlankParameters():
                self._classifier = _untrained_classifier(AutoConfig.from_pretrained(encoder, trust_remote_code=False))
        except (OSError, ValueError) as error:
            raise AacError(f"{path}: its encoder {encoder} cannot be loaded ({first_line(error)})") from error
        content["state_dict"].pop("encoder.embeddings.position_ids", None)  # older transformers saved it
        load_strictly(self._classifier, content["state_dict"], path)
        self._classifier.to(device)
        self._device = device
        self._known: dict[str, bool] = {}

    def __call__(self, texts: Sequence[str]) -> list[bool]:
        """Return True for each fluent caption, and False for each that has an error."""
        from aac_metrics.functional.fer import fer

        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            _, errors = fer(new, echecker=self._classifier, echecker_tokenizer=self._tokenizer, device=self._device)
            self._known.update(zip(new, (errors["fer"] == 0).tolist(), strict=True))
        return [self._known[text] for text in texts]


@contextmanager
def _download_url(name: str) -> Iterator[str]:
    """Yield a published detector's address, and add to any error in the block where to save the file by hand."""
    from huggingface_hub import is_offline_mode

    url = f"{_RELEASES}/{name}.ckpt"
    try:
        if is_offline_mode():
            raise AacError(f"HF_HUB_OFFLINE is set, so {url} is not fetched")
        yield url
    except AacError as error:
        path = detector_path(name)
        raise AacError(f"FENSE's fluency detector is missing: {error}. Save that file as {path}") from error


def _fetch_bert_files(name: str) -> Path:
    """Fetch the config and tokenizer of the BERT that a detector names, and return their folder.

    FENSE's checkpoints date from when BERT's name had no owner. A cache may still hold it under that name.
    """
    if re.fullmatch(r"bert-(base|large)-[\w-]+", name) and not is_here(name, hub_layouts.config_and_tokenizer):
        name = f"google-bert/{name}"
    return fetch(name, hub_layouts.config_and_tokenizer)


def _untrained_classifier(config: Any) -> Any:
    """Build FENSE's classifier around a BERT with this config, without downloading BERT's weights."""
    from aac_metrics.functional.fer import BERTFlatClassifier
    from torch import nn
    from transformers import AutoModel

    class Classifier(BERTFlatClassifier):
        """FENSE's classifier of errors: BERT with one linear layer on top."""

        def __init__(self) -> None:
            nn.Module.__init__(self)  # the parent's would download BERT's weights, which the checkpoint replaces
            self.encoder = AutoModel.from_config(config, trust_remote_code=False)
            self.dropout = nn.Identity()
            self.clf = nn.Linear(config.hidden_size, _OUTPUTS)

    return Classifier().float().eval()
