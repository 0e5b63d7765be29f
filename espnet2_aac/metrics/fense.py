"""Where FENSE's two models are. Scoring never starts their download by itself."""

import os

from espnet2_aac.errors import AacError
from espnet2_aac.metrics.java import INSTALL_COMMAND
from espnet2_aac.pretrained import hub_layouts
from espnet2_aac.pretrained.hub import fetch, is_here
from espnet2_aac.text_models.fluency import FluencyDetector, detector_path


def sentence_model() -> str:
    return os.environ.get("FENSE_SBERT", "sentence-transformers/paraphrase-TinyBERT-L6-v2")


def detector_obstacle() -> str | None:
    return None if detector_path().is_file() else f"FENSE's detector is not downloaded; run '{INSTALL_COMMAND}'"


def sentence_model_obstacle() -> str | None:
    source = sentence_model()
    if is_here(source, hub_layouts.sentence_model):
        return None
    return f"FENSE's model {source} is not downloaded; run '{INSTALL_COMMAND}'"


def fetch_fense_models() -> None:
    problems = []
    # Loading the detector also fetches the config and tokenizer of the BERT that it names.
    for get in FluencyDetector, lambda: fetch(sentence_model(), hub_layouts.sentence_model):
        try:
            get()
        except AacError as error:
            problems.append(str(error))
    if problems:
        raise AacError("\n".join(problems))
