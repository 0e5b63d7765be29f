"""Scoring captions that are in memory."""

from collections.abc import Sequence

from espnet2_aac.errors import AacError
from espnet2_aac.fileio.formats import Record
from espnet2_aac.scoring.catalog import resolve_names
from espnet2_aac.text import MAX_CAPTION_CHARACTERS, normalize_caption


def score_captions(
    candidates: Sequence[str], references: Sequence[Sequence[str]], metrics: Sequence[str] = ()
) -> Record:
    """What `scores.json` holds, with each metric as a fraction. `per_clip` is a list.

    Args:
        candidates: a caption for each clip.
        references: each clip's list of captions.
        metrics: exactly these, and a missing one is an error. By default, all that can be computed.
    """
    _require_texts(candidates, "candidates")
    if not isinstance(references, list | tuple) or len(references) != len(candidates):
        raise AacError(f"references must be a list with an entry for each of the {len(candidates)} candidates")
    for index, texts in enumerate(references):
        _require_texts(texts, f"references[{index}]")
        if not all(map(normalize_caption, texts)):
            raise AacError(f"references[{index}] has a caption without a word")
    wanted = resolve_names(metrics.split() if isinstance(metrics, str) else metrics)

    from espnet2_aac.scoring.metrics import evaluate  # slow to import

    record = evaluate(list(map(str, range(len(candidates)))), candidates, references, wanted).to_record()
    return record | {"per_clip": list(record["per_clip"].values())}


def _require_texts(texts: object, name: str) -> None:
    if not isinstance(texts, list | tuple) or not texts or not all(isinstance(text, str) for text in texts):
        raise AacError(f"{name} must be a list of one or more texts")
    if max(map(len, texts)) > MAX_CAPTION_CHARACTERS:
        raise AacError(f"{name} has a caption of over {MAX_CAPTION_CHARACTERS} characters")
