import json
import zipfile

import pytest

from espnet2_aac import Captioner
from test.support.tiny import ROOT

SAMPLE_MODEL = ROOT / "test/samples/v1/exp/tiny/model.zip"


def repack(source, target, change_card=None, **members):
    """Copy a packed model, with its card changed or some of its files replaced."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        card = json.loads(old.read("model.json"))
        if change_card:
            change_card(card)
        for name in old.namelist():
            new.writestr(
                name, json.dumps(card) if name == "model.json" else members.get(name.partition(".")[0], old.read(name))
            )
    return target


@pytest.fixture
def packed_with(tmp_path, monkeypatch):
    """Opens copies of the sample model as one captioner, each packed with the given decoding settings."""

    monkeypatch.syspath_prepend(SAMPLE_MODEL.parents[2])  # for its embedder

    def load(*settings, **options):
        models = [
            repack(SAMPLE_MODEL, tmp_path / f"{number}.zip", lambda card, conf=conf: card["inference"].update(conf))
            for number, conf in enumerate(settings)
        ]
        return Captioner.from_pretrained(models, allow_import=True, **{"method": "sample", "fluency": False} | options)

    return load
