"""Conversions that the stored samples do not reach. Each test writes its files as an older release did."""

import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from espnet2_aac.audio.clips import read_audio, wave_digest, write_audio
from espnet2_aac.cache.keys import digest, file_digest
from espnet2_aac.corpora import synth
from espnet2_aac.data import formats
from espnet2_aac.data.datadir import Clip, write_data_dir
from espnet2_aac.dumps.audio import Audio
from espnet2_aac.errors import AacError
from espnet2_aac.migrations import read_card_record
from espnet2_aac.migrations.work_folder import has_old_training, rekey_training
from espnet2_aac.model_io.card import parse_card
from espnet2_aac.model_io.files import locate_model
from espnet2_aac.recipe.steps import prepare_run
from test.support import toy
from test.support.tiny import ROOT, noise
from test.support.work import snapshot


def write_version_1(work, name, waves):
    """A dump of audio and features as the first release wrote it, with these samples for the set's clips."""
    workspace, folder = work.experiment().workspace, work.root / "dump/raw/16000" / name
    clips = workspace.clips(name)
    key = digest([(c.id, c.path, c.span, c.path.stat().st_size, c.path.stat().st_mtime_ns) for c in clips])
    records = []
    for number, (clip, wave) in enumerate(zip(clips, waves, strict=True)):
        write_audio(folder / (path := f"shards/{key}/{number}.wav"), wave, 16000)
        records.append({"id": clip.id, "path": path, "samples": len(wave), "digest": wave_digest(wave)})
    (folder / f"shards/{key}.jsonl").write_text("".join(json.dumps({"version": 1} | r) + "\n" for r in records))

    features = workspace.features(name)
    clips = [Audio(r["id"], folder / r["path"], r["samples"], r["digest"], 16000, folder, 3, None) for r in records]
    key = digest((16, [(clip.id, clip.digest) for clip in clips]))
    records = features.compute(clips, features.folder / f"shards/{key}.ark", "cpu")
    lines = (json.dumps({"version": 1} | {k: r[k] for k in ("id", "location", "frames")}) + "\n" for r in records)
    features.shard_file(key).write_text("".join(lines))


def test_an_earlier_dump_has_only_its_cut_clips_made_again(work, caplog):
    paths = [work.root / name for name in ("cut.mp3", "whole.mp3", "named wrongly.wav", "stereo.wav")]
    for seed, path in enumerate(paths):
        soundfile.write(path, noise(2, 32000, seed), 32000, format="WAV" if seed == 3 else "MP3")
    write_data_dir(work.root / "data/old", [Clip(f"c{i}", path, path.name, ("a hum",)) for i, path in enumerate(paths)])
    now = [read_audio(path, 16000) for path in paths]
    earlier = [now[0][:9000], now[1][40:] + np.float32(1e-5), now[2][:9000], now[3]]  # by another decoder
    write_version_1(work, "old", earlier)

    options = {"tag": "old", "pretrain_sets": "old"}
    work.run(last="dump_features", **options)
    workspace = work.experiment(**options).workspace
    for clip, expected in zip(
        workspace.recorded("old").clips.values(), [now[0], earlier[1], now[2], now[3]], strict=True
    ):
        np.testing.assert_array_equal(clip.read(), expected)
    dumped_again = [key for key, record in sorted(workspace.features("old").records.items()) if "checksum" in record]
    assert dumped_again == ["c0", "c2"]
    assert caplog.text.count("had been dumped cut short") == 2
    assert work.run(last="dump_features", **options) == [], "each is checked once"


def as_version(path, version, **changes):
    record = json.loads(path.read_text()) | changes | {"version": version}
    path.write_text(json.dumps({key: value for key, value in record.items() if key != "crc32" and value != "dropped"}))


def test_scenes_of_the_first_release_are_not_rendered_again_after_a_move(work):
    folder = work.root / "data/synth_test"
    place = (folder / "wav.scp").read_text().split()[1].rsplit("/", 2)[0]
    steps = {"scenes": digest(*synth.scene_inputs(6), place)}
    (folder / "fingerprint.json").write_text(json.dumps({"version": 1, "steps": steps}))
    before = snapshot(folder / "audio")
    prepare_run(work.experiment(), 1, 12)
    synth.prepare_synth(work.root / "data", scale=0.05)
    assert snapshot(folder / "audio") == before and not list(folder.glob("*.changed"))


def test_what_was_keyed_by_a_zips_bytes_is_neither_trained_nor_decoded_again(work, tmp_path):
    packed = shutil.copy(work.exp / "model.zip", tmp_path / "model.zip")
    tuned = {"last": "finetune", "tag": "tuned", "pretrained_model": str(packed), "finetune_args": "--max_epoch 1"}
    imported = {"first": "import_model", "last": "decode", "tag": "imported", "inference_aac_model": str(packed)}
    work.run(**tuned), work.run(**imported)

    settings = work.root / "exp/tuned/finetune/settings.json"
    inputs = formats.load("training", settings)["inputs"] | {"--pretrained_model": file_digest(packed)}
    as_version(settings, 2, inputs=inputs, files="dropped")
    settings.with_name("fingerprint.json").unlink()
    for decoding in work.outputs("decode", tag="imported", inference_aac_model=str(packed)):
        for name, records in decoding.shards.items():
            keys = [digest((file_digest(packed), *decoding.identify([decoding.items[r["id"]]])[1:])) for r in records]
            decoding.shard_file(name).unlink()
            decoding.save_shard(digest(keys), [r | {"key": key} for r, key in zip(records, keys, strict=True)])
    as_version(work.root / "exp/imported/imported/model.json", 2, notes="dropped", seen="dropped")
    work.output("import_model", tag="imported", inference_aac_model=str(packed)).stamp.write()
    assert work.run(**tuned) == [] == work.run(**imported)


@pytest.mark.parametrize("kind", ["imported member", "imported ensemble", "plug-in"])
def test_a_decoding_that_was_keyed_by_files_of_weights_alone_is_kept(work, kind):
    def run(last, **options):
        work.experiment(**options).save(work.root / "exp" / options["tag"] / "experiment.json")
        work.run(last=last, **options)
        return options

    run("format_audio", tag="tiny")
    if kind == "imported member":
        run("import_model", tag="other", inference_aac_model=str(work.exp / "model.zip"))
        options = run("decode", tag="both", ensemble_tags="other tiny")
        old = digest([file_digest(work.exp / "model.zip"), file_digest(locate_model(work.exp))])
    elif kind == "imported ensemble":
        work.run("pack", "pack", tag="both", ensemble_tags="tiny tiny")
        options = run("decode", tag="other", inference_aac_model=str(packed := work.root / "exp/both/model.zip"))
        old = file_digest(packed)
    else:
        args = "--max_epoch 1 --encoder test.support.toy:FrameEncoder --model_conf downsample_stride=3"
        options = run("decode", tag="toy", aac_args=args, finetune_args="--max_epoch 1", mixup_source="none")
        old = file_digest(locate_model(work.root / "exp/toy"))
    for decoding in work.outputs("decode", **options):
        for name, records in decoding.shards.items():
            keys = [digest((old, *decoding.identify([decoding.items[r["id"]]])[1:])) for r in records]
            decoding.shard_file(name).unlink()
            decoding.save_shard(digest(keys), [r | {"key": key} for r, key in zip(records, keys, strict=True)])
    assert work.run("decode", "decode", **options) == []


def test_the_dumps_of_a_plug_in_encoder_keep_serving(work):
    options = {"tag": "toy", "aac_args": "--encoder test.support.toy:FrameEncoder --model_conf downsample_stride=3"}
    work.run(last="dump_features", **options)
    workspace, code = work.experiment(**options).workspace, file_digest(Path(toy.__file__))
    part, features = workspace.encoder, workspace.features_dir(workspace.encoder.card)
    old_features = features.name[:-16] + digest(digest(part.card.digest, code), 16)
    (part.folder / "fingerprint.json").unlink()
    part.folder.rename(part.folder.with_name(f"encoder-{digest(part.component, {}, code)}"))
    features.rename(features.with_name(old_features))
    assert work.run(last="dump_features", **options) == []


def test_a_card_that_names_a_moved_class_names_its_new_module(finished):
    card = json.loads((finished.exp / "finetune/model.json").read_text()) | {"version": 2}
    card["embedder"]["name"] = "espnet2_aac.embedders.hashed:HashedWords"
    name = read_card_record(json.dumps(card).encode(), "card")["embedder"]["name"]
    assert pkgutil.resolve_name(name).__name__ == "HashedWords"


@pytest.mark.parametrize("change", [{"history": 5}, {"history": ["pretrain"]}, {"encoder": None}])
def test_a_malformed_older_card_is_refused_by_name(change):
    card = json.loads((ROOT / "test/samples/v2/exp/tiny/finetune/model.json").read_text()) | change
    with pytest.raises(AacError, match="my model.json"):
        parse_card(json.dumps(card).encode(), "my model.json")


def test_a_run_that_names_another_plug_in_leaves_an_older_phase_for_the_right_run_to_convert(tmp_path):
    record = {"version": 2, "config": {}, "inputs": {"loss term mine": "old", "data": "same", "fusion": None}}
    (tmp_path / "settings.json").write_text(json.dumps(record))
    rekey_training(tmp_path, {"another": "other"}, {})
    assert has_old_training(tmp_path)
    rekey_training(tmp_path, {"old": "new"}, {})
    inputs = formats.load("training", tmp_path / "settings.json")["inputs"]
    assert inputs == record["inputs"] | {"loss term mine": "new"} and not has_old_training(tmp_path)
