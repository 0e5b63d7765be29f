"""What a release stored must open in every later one. A sample is never written again; see docs/formats.md."""

import json
import re
import shutil

import pytest
import torch

from espnet2_aac import AacError, Captioner
from espnet2_aac.bin import recipe
from espnet2_aac.cache.keys import file_digest
from espnet2_aac.data import formats
from espnet2_aac.migrations import read_ranked
from espnet2_aac.mixup.journal import Journal
from espnet2_aac.model_io.load import load_model
from espnet2_aac.recipe.experiment import Experiment
from espnet2_aac.recipe.scoring import write_results
from espnet2_aac.recipe.steps import statuses
from espnet2_aac.train.folder import read_summary
from test.support import tiny
from test.support.work import Work, snapshot

SAMPLES = tiny.ROOT / "test/samples"
SAMPLE = SAMPLES / "v1"
DECODED = "exp/tiny/decode/decode/synth_test"


@pytest.fixture(params=sorted(path.name for path in SAMPLES.iterdir()))
def sample(request):
    return SAMPLES / request.param


@pytest.fixture
def stored(sample, tmp_path, monkeypatch):
    """A whole work folder. Its paths are relative, so it is used from within."""
    monkeypatch.chdir(root := shutil.copytree(sample, tmp_path / sample.name, symlinks=True))
    monkeypatch.syspath_prepend(root)
    return Work(root, tiny.shell_defaults() | json.loads((root / "options.json").read_text()))


@pytest.mark.parametrize("model", ["exp/tiny/model.zip", "exp/tiny", "exp/tiny/finetune/checkpoint.pth"])
def test_a_stored_model_gives_its_stored_candidates(sample, model):
    inference = Experiment.load(sample / "exp/tiny/experiment.json").inference
    captioner = Captioner(load_model(sample / model, allow_import=True), inference, "cpu")
    for key, nbest in read_ranked(sample / "exp/tiny/decode/beam/test/nbest.jsonl").items():
        found = captioner(sample / f"audio/{key}.flac")
        assert [c.text for c in found] == [h.text for h in nbest.hypotheses]
        assert [c.log_prob for c in found] == pytest.approx([h.log_prob for h in nbest.hypotheses], abs=1e-4)


def test_a_stored_ensemble_gives_its_members_captions():
    ensemble, member = (
        Captioner.from_pretrained(SAMPLES / "v2" / name, allow_import=True)
        for name in ("ensemble.zip", "exp/tiny/model.zip")
    )
    clip = SAMPLES / "v2/audio/test0.flac"
    assert ensemble(clip, max_length=8)[0].text == member(clip, max_length=8)[0].text


def test_stored_dumps_caches_mixups_and_lists_are_used_as_they_are(sample, stored):
    def contents(root):
        patterns = "dump/feats/**/*.ark", "dump/embeddings/**/*.npy", "dump/raw/**/*.flac", "exp/*/*/*.pth"
        return sorted(file_digest(path) for pattern in patterns for path in root.glob(pattern))

    # The copy has new times, so its files are read again. Nothing is computed from them again.
    assert set(stored.run(last="rerank")) <= {"load_parts", "format_audio"}
    assert contents(stored.root) == contents(sample) and not list(stored.root.rglob("*.changed"))
    stored.run("score", "score")
    before, after = (
        json.loads((root / "exp/tiny/decode/beam/test/scores.json").read_text()) for root in (sample, stored.root)
    )
    assert [after[name] for name in ("bleu_1", "cider_d")] == pytest.approx([before["bleu_1"], before["cider_d"]])
    results = write_results(Experiment.load(stored.exp / "experiment.json"))
    assert re.search(rf"BLEU-1 +\| {100 * before['bleu_1']:.1f} ", results) and "Caution" not in results
    assert all(current is True for _, current in statuses(stored.experiment(), 3, 12))


def test_asking_for_the_status_of_a_stored_work_folder_converts_nothing(stored):
    before = snapshot(stored.root)
    assert list(statuses(stored.experiment(), 3, 12)) and snapshot(stored.root) == before


def test_a_stored_checkpoint_resumes(sample, stored):
    stored.run(last="finetune", finetune_args="--max_epoch 2")
    before, after = (read_summary(root / "exp/tiny/finetune").history for root in (sample, stored.root))
    assert len(after) == 2 and after[:1] == before


def test_stored_llm_replies_are_read():
    journal = Journal(SAMPLE / "generated.jsonl")
    assert [record["caption"] for record in journal.accepted] == ["A hum drones under a hiss"]
    assert [record["reason"] for record in journal.rejected] == ["refusal"]


def rerun(work):
    work.run(last="pack")


def rescore(work):
    (work.root / DECODED / "scores.json").unlink()
    work.run("score", "score")


def start_a_job(work):
    recipe.main.__wrapped__(["job", str(work.experiment().save_for_run()), str(work.root / "exp/tiny/plans/work.json")])


# For each format: a file of a finished experiment, and what a user does that reads it.
# `nbest.jsonl` is only written, for other tools.
READERS = {
    "model": ("exp/tiny/finetune/model.json", lambda work: load_model(work.exp, allow_import=True)),
    "checkpoint": ("exp/tiny/finetune/checkpoint.pth", lambda work: work.run(finetune_args="--max_epoch 4")),
    "training": ("exp/tiny/finetune/settings.json", rerun),
    "fingerprint": ("exp/tiny/fingerprint.json", rerun),
    "shard": ("dump/feats/*/synth_train/shards/*.jsonl", rerun),
    "component": ("downloads/models/encoder-*/component.json", rerun),
    "mixups": ("data/mixup_rule/mixups.jsonl", lambda work: work.run("mix_audio")),
    "ranked": (f"{DECODED}/ranked.jsonl", rescore),
    "candidate_scores": (f"{DECODED}/scorers/*.json", lambda w: w.run(inference_args="--rerank_conf decoder=0.6")),
    "scores": (f"{DECODED}/scores.json", lambda work: write_results(work.experiment())),
    "experiment": ("exp/tiny/experiment.json", lambda work: Experiment.load(work.exp / "experiment.json")),
    "work": ("exp/tiny/plans/work.json", start_a_job),
}


def as_a_later_release_writes(path, kind):
    if path.suffix == ".pth":
        torch.save(torch.load(path, weights_only=False) | {"version": formats.VERSIONS[kind] + 1}, path)
        return
    texts = path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
    records = [formats.check_version(kind, json.loads(text), path) for text in texts]
    with pytest.MonkeyPatch.context() as later:
        later.setitem(formats.VERSIONS, kind, formats.VERSIONS[kind] + 1)
        formats.save_lines(kind, path, records)
    if (stamp := path.with_name("fingerprint.json")).exists() and stamp != path:
        record = formats.load("fingerprint", stamp)
        for files in record["files"].values():
            files.update({path.name: file_digest(path)} if path.name in files else {})
        formats.save("fingerprint", stamp, record)


@pytest.mark.parametrize("kind", READERS)
def test_the_reader_of_each_format_refuses_a_newer_one_and_leaves_it(work, kind):
    pattern, read = READERS[kind]
    formats.save("work", work.exp / "plans/work.json", {"step": "pack", "sets": [], "work": []})
    work.experiment().save(work.exp / "experiment.json")
    for path in (paths := sorted(work.root.glob(pattern))):
        as_a_later_release_writes(path, kind)
    before = [path.read_bytes() for path in paths]
    with pytest.raises(AacError, match=f"{kind} format {formats.VERSIONS[kind] + 1} is newer than this release"):
        read(work)
    assert [path.read_bytes() for path in paths] == before


def test_each_format_is_documented_with_its_version():
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \|", (tiny.ROOT / "docs/formats.md").read_text(), re.MULTILINE)
    assert {kind: int(version) for kind, version in rows} == formats.VERSIONS
