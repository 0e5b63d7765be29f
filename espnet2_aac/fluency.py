"""FENSE's disfluency detector (Zhou et al., 2022), for mix-ups, reranking and scoring."""

import os
from collections.abc import Sequence
from pathlib import Path

from espnet2_aac.errors import AacError, first_line
from espnet2_aac.fileio.hub import fetch
from espnet2_aac.settings.inference import FLUENCY_DETECTOR

_RELEASES = "https://github.com/blmoistawinde/fense/releases/download/V0.1"
_SHA256 = {
    "echecker_clotho_audiocaps_base": "1a719f090af70614bbdb9f9437530b7e133c48cfa4a58d964de0d47fc974a2fa",
    "echecker_clotho_audiocaps_tiny": "90ed0ac5033ec497ec66d4f68588053813e085671136dae312097c96c504f673",
}
_OUTPUTS = 6  # five kinds of error, then "any error"


def detector_path(name: str = FLUENCY_DETECTOR) -> Path:
    """Where aac-metrics too keeps a published detector. Any other name is a path."""
    if name not in _SHA256:
        return Path(name).expanduser()
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    default = Path(os.environ.get("TORCH_HOME", cache / "torch")) / "hub" / "fense_data"
    return Path(os.environ.get("FENSE_DATA", default)).expanduser() / f"{name}.ckpt"


def fetch_detector(name: str = FLUENCY_DETECTOR) -> Path:
    from huggingface_hub import is_offline_mode

    from espnet2_aac.fileio.download import Remote, download

    path = detector_path(name)
    if path.is_file() or name not in _SHA256:
        return path
    url = f"{_RELEASES}/{name}.ckpt"
    try:
        if is_offline_mode():
            raise AacError(f"HF_HUB_OFFLINE is set, so {url} is not fetched")
        return download(Remote(url, f"sha256:{_SHA256[name]}"), path)
    except AacError as error:
        raise AacError(f"FENSE's fluency detector is missing: {error}. Save that file as {path}") from error


class FluencyDetector:
    """Says of each caption whether it is fluent. A text is judged once."""

    def __init__(self, name: str = FLUENCY_DETECTOR, device: str = "cpu") -> None:
        path = fetch_detector(name)

        from aac_metrics.functional.fer import BERTFlatClassifier
        from transformers import AutoTokenizer

        from espnet2_aac.fileio.weights import load_strictly, load_torch_file

        content = load_torch_file(path)
        if not {"model_type", "state_dict"} <= content.keys() or content.get("num_classes") != _OUTPUTS:
            raise AacError(f"{path}: not a FENSE detector: expected model_type, state_dict and 6 classes")
        encoder = str(fetch(content["model_type"]))
        try:
            self._classifier = BERTFlatClassifier(encoder, _OUTPUTS)
            self._tokenizer = AutoTokenizer.from_pretrained(encoder)
        except (OSError, ValueError) as error:
            raise AacError(f"{path}: its encoder {encoder} cannot be loaded ({first_line(error)})") from error
        content["state_dict"].pop("encoder.embeddings.position_ids", None)  # older transformers saved it
        load_strictly(self._classifier, content["state_dict"], path)
        self._classifier.to(device)
        self._device = device
        self._known: dict[str, bool] = {}

    def __call__(self, texts: Sequence[str]) -> list[bool]:
        from aac_metrics.functional.fer import fer

        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            _, errors = fer(new, echecker=self._classifier, echecker_tokenizer=self._tokenizer, device=self._device)
            self._known.update(zip(new, (errors["fer"] == 0).tolist(), strict=True))
        return [self._known[text] for text in texts]
