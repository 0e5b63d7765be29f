"""Shards that stay put, dirty corpora, leaks, and dumps that an earlier release cut short."""

import json
import shutil

import pytest

from espnet2_aac.config.training import TrainConfig
from espnet2_aac.data.datadir import Clip, read_mapping, write_data_dir
from espnet2_aac.dumps.workspace import Workspace
from espnet2_aac.errors import AacError
from espnet2_aac.recipe import disk
from espnet2_aac.recipe.scoring import write_results
from espnet2_aac.recipe.steps import statuses
from test.support.tiny import write_noise
from test.support.work import snapshot


def payloads(root):
    return {name: stamp for name, stamp in snapshot(root / "dump").items() if name.endswith((".ark", ".flac", ".wav"))}


def add_set(work, name, seconds):
    """Clips of noise, as `<name>0`, `<name>1` and so on."""
    paths = [write_noise(work.root / "audio" / f"{name}{i}.wav", s, 8000, seed=i) for i, s in enumerate(seconds)]
    write_data_dir(work.root / "data" / name, [Clip(path.stem, path, path.name, ("a steady hiss",)) for path in paths])
    return paths


def test_asking_for_every_steps_status_leaves_the_work_folder_as_it_was(work):
    (work.root / "dump/raw/16000/synth_test/wav.scp").write_text("")
    next(work.root.glob("dump/feats/*/synth_train/shards/*.ark")).unlink()
    before, answers = snapshot(work.root), set()
    for changes in (
        {},
        {"tag": "new", "mixup_count": "20"},
        {"tag": "new", "aac_args": "--encoder_conf layer=2 --tokenizer from_captions --embedder hashed_words"},
        {"aac_args": "--max_epoch 8"},
        {"inference_aac_model": str(work.exp / "model.zip"), "inference_args": "--tune_rerank true"},
    ):
        answers |= {
            status if isinstance(status, bool) else "waits" for _, status in statuses(work.experiment(**changes), 1, 14)
        }
    assert snapshot(work.root) == before and answers == {True, False, "waits"}


def test_removing_a_mixup_dumps_nothing_and_adding_one_dumps_only_that(work, tmp_path):
    names = [f"synth_train-{number:05d}.flac" for number in range(18)]
    entries = [
        {"audio_files": [names[i % 18], names[i // 18 + 15]], "chatgpt_mixups": [f"a hum {i}"]} for i in range(40)
    ]
    options = {"tag": "p", "mixup_source": "published", "mixup_count": "99", "mixup_fluency": "false"}

    def dump():
        (tmp_path / "m.json").write_text(json.dumps({"dataset": entries}))
        return work.run(last="dump_mixup_features", mixup_file=str(tmp_path / "m.json"), **options)

    dump()
    before = payloads(work.root)
    entries[0]["chatgpt_mixups"] = []
    assert dump() == ["mixups"] and payloads(work.root) == before
    entries.append({"audio_files": names[:2], "chatgpt_mixups": ["a new one"]})
    assert dump() == ["mixups", "mix_audio", "dump_mixup_features"]
    after = payloads(work.root)
    assert before.items() <= after.items() and len(after) == len(before) + 2  # its audio, and one ark


def test_stage_1_does_not_count_the_shards_of_other_mixups_as_space_that_is_spent(work):
    def needed(**changes):
        experiment = work.experiment(**changes)
        return disk.needed_bytes(experiment, disk.measure_sets(experiment), 0)[work.root / "dump/feats"]

    [shards] = work.root.glob("dump/feats/*/mixup_rule/shards")
    size = sum(path.stat().st_size for path in shards.glob("*.ark"))
    assert needed() == 0 and 0.5 * size < needed(mixup_count="11") < 2 * size


def test_bad_pretraining_clips_are_left_out_listed_and_stated(work, caplog):
    paths = add_set(work, "web", [1] * 50 + [0.1, 3.9, 4.2, 4.3, 300])
    paths[0].write_bytes(b""), paths[1].write_text("<html>"), paths[2].unlink()
    options = {"tag": "dirty", "pretrain_sets": "web", "max_bad_share": "0.2", "aac_args": "--max_epoch 1"}
    work.run(**options)
    causes = work.experiment(**options).workspace.left_out["web"]
    expected = {0: "empty", 1: "damaged", 2: "no such", 50: "too short", 52: "too long", 53: "too long", 54: "too long"}
    assert causes.keys() == {f"web{i}" for i in expected} and all(
        text in causes[f"web{i}"] for i, text in expected.items()
    )
    assert "7 clips of web cannot be used" in caplog.text
    assert len(work.output("pretrain", **options).run.train_examples) == 48 + 12
    write_results(work.experiment(**options))
    assert "7 of the 55 clips of web could not be used" in (work.root / "exp/dirty/RESULTS.md").read_text()
    assert work.run(**options) == []

    for share, count in ("0.05", 4), ("0.1", 7):  # found on reading, and found by the model
        with pytest.raises(
            AacError, match=f"{count} of the 55 clips of web cannot be used, more than the share of {share}"
        ):
            work.run(**options | {"tag": "strict", "max_bad_share": share})


@pytest.mark.parametrize("role", ["valid_set", "test_sets", "train_set"])
@pytest.mark.parametrize(("seconds", "cause"), [(0.1, "too short"), (9, "too long")])
def test_in_any_other_set_a_bad_clip_is_an_error_even_if_it_is_pretrained_on_too(work, role, seconds, cause):
    add_set(work, "web", [1] * 20 + [seconds])
    with pytest.raises(AacError, match=f"(?s)web20.*{cause}"):
        work.run(last="check_model", tag="dirty", pretrain_sets="web", **{role: "web"})


def test_a_segment_that_overshoots_its_recording_is_remarked_on(work):
    add_set(work, "web", [1, 1])
    (work.root / "data/web/segments").write_text("web0 web0 0 1.4\nweb1 web1 0 1.8\n")
    work.run(last="format_audio", tag="web", pretrain_sets="web")
    [remark] = work.experiment().workspace.recorded("web").remarks
    assert "(segment web1): ends 0.8 s after" in remark


def test_leaks_and_overshooting_segments_are_warned_of_and_stated(work, caplog):
    paths = add_set(work, "web", [1, 1, 1])
    shutil.copy(read_mapping(work.root / "data/synth_valid/wav.scp")["synth_valid-00003"], paths[0])
    (work.root / "data/web/segments").write_text("web0 web0 0 -1\nweb1 web1 0 1.4\nweb2 web2 0 1.8\n")
    options = {"tag": "leaky", "pretrain_sets": "web synth_test", "aac_args": "--max_epoch 1"}
    work.run(**options)
    write_results(work.experiment(**options))
    for text in caplog.text, (work.root / "exp/leaky/RESULTS.md").read_text():
        assert "1 of the 6 clips of synth_valid have the same audio as clips of web" in text
        assert "The set synth_test trained the model" in text
        assert "(segment web2): ends 0.8 s after" in text and "segment web1" not in text


def test_a_hand_written_list_of_left_out_clips_is_read_or_refused_by_line(tmp_path):
    (path := tmp_path / "left_out.tsv").write_text("\ufeffweb\tweb0\tempty\r\n\nweb\tweb1\ttoo\tlong\n")
    assert Workspace(tmp_path, TrainConfig(), left_out_file=path).left_out == {
        "web": {"web0": "empty", "web1": "too\tlong"}
    }
    path.write_text("web\tweb0\tempty\nweb web1\n")
    with pytest.raises(AacError, match="left_out.tsv, line 2: .*between tabs"):
        _ = Workspace(tmp_path, TrainConfig(), left_out_file=path).left_out
