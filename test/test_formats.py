"""What a release stored must open in every later one. `samples/v1` is never written again; see docs/formats.md."""

import json
import shutil

import pytest

from espnet2_aac import AacError, Captioner
from espnet2_aac.fileio import formats
from espnet2_aac.mixup.journal import Journal
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.results import write_results
from espnet2_aac.store.load import load_model
from espnet2_aac.store.nbest import read_nbest
from espnet2_aac.train.summary import read_summary
from test.support import tiny
from test.support.work import Work

SAMPLE = tiny.ROOT / "test/samples/v1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A whole work folder. Its paths are relative, so it is used from within."""
    monkeypatch.chdir(root := shutil.copytree(SAMPLE, tmp_path / "v1", symlinks=True))
    monkeypatch.syspath_prepend(root)
    return Work(root, tiny.shell_defaults() | json.loads((root / "options.json").read_text()))


@pytest.mark.parametrize("model", ["exp/tiny/model.zip", "exp/tiny", "exp/tiny/finetune/checkpoint.pth"])
def test_a_stored_model_gives_its_stored_candidates(model):
    inference = Experiment.load(SAMPLE / "exp/tiny/experiment.json").inference
    captioner = Captioner(load_model(SAMPLE / model, allow_import=True), inference, "cpu")
    for key, nbest in read_nbest(SAMPLE / "exp/tiny/decode/beam/test/nbest.jsonl").items():
        found = captioner(SAMPLE / f"audio/{key}.flac")
        assert [c.text for c in found] == [h.text for h in nbest.hypotheses]
        assert [c.log_prob for c in found] == pytest.approx([h.log_prob for h in nbest.hypotheses], abs=1e-4)


def test_stored_dumps_caches_mixups_and_lists_are_used_as_they_are(stored):
    # The copy has new times, so its files are read again. Nothing is computed from them again.
    assert set(stored.run(last="rerank")) <= {"load_parts", "format_audio"}
    stored.run("score", "score")
    assert "CIDEr-D" in write_results(Experiment.load(stored.exp / "experiment.json"))


def test_a_stored_checkpoint_resumes(stored):
    stored.run(last="finetune", finetune_args="--max_epoch 2")
    before, after = (read_summary(root / "exp/tiny/finetune").history for root in (SAMPLE, stored.root))
    assert len(after) == 2 and after[:1] == before


def test_stored_llm_replies_are_read():
    journal = Journal(SAMPLE / "generated.jsonl")
    assert [record["caption"] for record in journal.accepted] == ["A hum drones under a hiss"]
    assert [record["reason"] for record in journal.rejected] == ["refusal"]


@pytest.mark.parametrize("kind", formats.VERSIONS)
def test_each_format_is_documented_and_a_newer_one_is_refused(kind):
    assert f"| `{kind}` | {formats.VERSIONS[kind]} |" in (tiny.ROOT / "docs/formats.md").read_text()
    with pytest.raises(AacError, match="newer than this release"):
        formats.check_version(kind, {"version": formats.VERSIONS[kind] + 1}, "file")
