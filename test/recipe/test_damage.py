"""Whichever stored file is damaged, a run ends with the undisturbed captions or with a message that names the file."""

import random
import re

import pytest

from espnet2_aac import AacError, Captioner
from espnet2_aac.data.datadir import read_mapping
from espnet2_aac.recipe.scoring import write_results

DECODED = "exp/tiny/decode/decode/synth_test"
REMADE = [
    *(f"downloads/models/{name}" for name in ("encoder-*/*.safetensors", "tokenizer-*/tokenizer.json")),
    *(f"downloads/models/{part}-*/component.json" for part in ("encoder", "embedder", "tokenizer")),
    *(f"dump/raw/*/synth_train/{name}" for name in ("wav.scp", "utt2digest", "shards/*.jsonl")),
    "dump/raw/*/mixup_rule/shards/*/*.flac",
    *(f"dump/feats/*/synth_train/{name}" for name in ("feats.scp", "shards/*.jsonl", "shards/*.ark")),
    *(f"dump/feats/*/{name}/shards/*.ark" for name in ("mixup_rule", "synth_test")),
    *(f"dump/embeddings/*/shards/*.{suffix}" for suffix in ("jsonl", "npy")),
    *(f"data/mixup_rule/{name}" for name in ("mixups.jsonl", "captions", "source_set", "fingerprint.json")),
    *(f"exp/tiny/finetune/{name}" for name in ("model.json", "tokenizer.json", "encoder.safetensors", "summary.json")),
    *(f"{DECODED}/{name}" for name in ("nbest.jsonl", "ranked.jsonl", "rerank.json", "captions.csv", "scores.json")),
    *(f"{DECODED}/{name}" for name in ("shards/*.jsonl", "scorers/*.json", "fingerprint.json")),
    *(f"exp/tiny/{name}" for name in ("model.zip", "fingerprint.json")),
]
LOST = [
    f"exp/tiny/{name}"
    for name in ("pretrain/valid.acc.best.pth", "finetune/valid.acc.best.pth", "finetune/settings.json")
]


def flip(data, rng):
    place = rng.randrange(len(data) // 4, 3 * len(data) // 4)
    return data[:place] + bytes([data[place] ^ 1 << rng.randrange(7)]) + data[place + 1 :]


def cut(data, rng):
    """At the end of a line, if it has lines."""
    return data[: data.rfind(b"\n", 0, len(data) // 2) + 1 or len(data) // 2]


def damage(work, pattern, harm):
    rng = random.Random(pattern)
    path = rng.choice(sorted(work.root.glob(pattern))).resolve()
    path.write_bytes(harm(path.read_bytes(), rng))
    return path


def read_everything(work, pattern):
    """Runs that between them read the damaged file. Returns the candidates of each."""
    if ".flac" in pattern:  # its features were there already
        for ark in work.root.glob("dump/feats/*/mixup_rule/shards/*.ark"):
            ark.unlink()
    runs = [{}, {"inference_tag": "again"}]
    if not pattern.startswith((DECODED, "exp/tiny/f")):
        runs.append({"tag": "again"} | ({"pretrain_tag": "tiny"} if pattern.startswith("exp") else {}))
    for changes in runs:
        work.run(last="pack" if not changes else "rerank", **changes)
    write_results(work.experiment())
    return [(work.experiment(**changes).decode_dir("synth_test") / "ranked.jsonl").read_text() for changes in runs]


def read_all(sources):
    return [source.read() for source in sources.values()]


# For each kind of payload: its files, and how a later step reads them.
PAYLOADS = [
    ("downloads/models/encoder-*/*.safetensors", lambda space: space.encoder.weights()),
    ("dump/raw/*/mixup_rule/shards/*/*.flac", lambda space: read_all(space.mixed("mixup_rule").clips)),
    ("dump/feats/*/synth_train/shards/*.ark", lambda space: read_all(space.dump("synth_train").features)),
    (
        "dump/embeddings/*/shards/*.npy",
        lambda space: space.embeddings(["synth_train", "synth_valid", "mixup_rule"]).vectors(),
    ),
]


@pytest.mark.parametrize(("pattern", "read"), PAYLOADS, ids=["encoder", "audio", "features", "embeddings"])
def test_a_damaged_payload_is_named_on_reading_and_made_by_the_next_run(work, pattern, read):
    path = damage(work, pattern, flip)
    with pytest.raises(AacError, match=f"{re.escape(str(path))}.*Run (again from stage|the same command)"):
        read(work.experiment().workspace)
    assert work.run(last="pack")
    read(work.experiment().workspace)


@pytest.mark.slow
@pytest.mark.parametrize("harm", [flip, cut])
@pytest.mark.parametrize("pattern", REMADE)
def test_what_can_be_made_again_is(work, finished, pattern, harm):
    path = damage(work, pattern, harm)
    try:
        lists = read_everything(work, pattern)
    except AacError as error:
        assert str(path) in str(error) and re.search("Run (again from stage|the same command)", str(error))
        lists = read_everything(work, pattern)
    assert set(lists) == {(finished.decoded / "ranked.jsonl").read_text()}
    for name in "captions.csv", "nbest.jsonl", "../../../model.zip":
        assert (work.decoded / name).read_bytes() == (finished.decoded / name).read_bytes()
    for table in work.root.glob("dump/*/*/synth_train/*.scp"):
        assert len(read_mapping(table)) == 18


@pytest.mark.parametrize("harm", [flip, pytest.param(cut, marks=pytest.mark.slow)])
@pytest.mark.parametrize("pattern", [pytest.param(LOST[0], marks=pytest.mark.slow), *LOST[1:]])
def test_what_cannot_is_named_with_the_way_out(work, pattern, harm):
    path = damage(work, pattern, harm)
    with pytest.raises(AacError, match=rf"({re.escape(path.name)}|best.pth): damaged.*(Restore it|Delete it)"):
        read_everything(work, pattern)
        work.run(last="decode", inference_args="--seed 1")  # the stored candidates serve every other decoding


def test_a_damaged_checkpoint_is_not_resumed(work):
    damage(work, "exp/tiny/finetune/checkpoint.pth", flip)
    with pytest.raises(AacError, match=r"checkpoint\.pth: damaged.*delete .*finetune"):
        work.run(finetune_args="--max_epoch 4")


@pytest.mark.parametrize("name", ["model.json", "tokenizer.json", "encoder.safetensors", "valid.acc.best.pth"])
def test_a_damaged_training_folder_does_not_caption(work, name):
    damage(work, f"exp/tiny/finetune/{name}", flip)
    with pytest.raises(AacError, match=f"{name}: damaged"):
        Captioner.from_pretrained(work.exp, allow_import=True, fluency=False)


def test_captions_that_were_edited_are_scored_with_a_note_and_never_lost(work):
    header, first, *rest = (work.decoded / "captions.csv").read_text().splitlines()
    (work.decoded / "captions.csv").write_text(edited := "\n".join([header, f"{first} by hand", *rest]))
    assert work.run("score") == ["score"]
    assert "captions.csv was changed after stage 11." in work.output("score").read()["system"]["cautions"]
    assert work.run() == ["rerank", "score"] and (work.decoded / "captions.csv.changed").read_text() == edited
