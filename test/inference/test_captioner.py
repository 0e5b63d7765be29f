import csv
import json
import shutil
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np
import pytest
import soundfile
import torch

from espnet2_aac import AacError, Captioner
from espnet2_aac.data.datadir import read_mapping
from espnet2_aac.migrations import read_ranked
from espnet2_aac.model_io.load import load_model
from test.inference.conftest import repack
from test.support import toy
from test.support.tiny import noise, write_noise


@pytest.fixture(scope="module")
def captioner(finished):
    return Captioner.from_pretrained(finished.exp / "model.zip", allow_import=True)


@pytest.mark.parametrize(
    "decoding",
    ["--tune_rerank true --seed 3", *(pytest.param(args, marks=pytest.mark.slow) for args in ("", "--method beam"))],
)
def test_a_packed_model_gives_the_captions_of_stage_11_once_all_else_is_deleted(work, finished, tmp_path, decoding):
    work.run(last="pack", inference_args=decoding)
    with (work.decoded / "captions.csv").open() as stream:
        expected = {row["file_name"]: row["caption_predicted"] for row in csv.DictReader(stream)}
    ranked = read_ranked(work.decoded / "ranked.jsonl")
    packed = shutil.move(work.exp / "model.zip", tmp_path)
    shutil.rmtree(work.root)

    captioner = Captioner.from_pretrained(packed, allow_import=True)
    for name, caption in expected.items():
        candidates = captioner(finished.root / "data/synth_test/audio" / name)
        assert candidates[0].text == caption
        assert [c.score for c in candidates] == pytest.approx([h.score for h in ranked[name[:-5]].hypotheses], abs=1e-4)


def test_a_packed_model_holds_no_path_of_this_machine(finished):
    data = (finished.exp / "model.zip").read_bytes()
    assert str(finished.root.parent).encode() not in data and b"WordEmbedder" in data


def test_files_arrays_and_tensors_give_the_same_captions(captioner, tmp_path):
    stereo = (np.stack([noise(2, 44100), noise(2, 44100, seed=1)], axis=1) * 32768).astype(np.int16)
    soundfile.write(tmp_path / "a.wav", stereo, 44100)
    expected = captioner(tmp_path / "a.wav")
    assert (expected[0].start, expected[0].end) == (0, 2) and len(expected) > 1
    for samples in stereo, stereo.T / 32768, torch.from_numpy(stereo.T / 32768).float():
        assert captioner(samples, 44100) == expected
    with pytest.raises(AacError, match="need their rate"):
        captioner(stereo)


def test_threads_share_a_captioner(captioner):
    clips = [noise(0.5 + index / 8, seed=index) for index in range(8)]
    expected = [captioner(clip, 16000) for clip in clips]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(captioner, clips * 2, [16000] * 16)) == expected * 2


@pytest.mark.slow
def test_a_packed_model_reranks_with_the_embedder_of_stage_11(work):
    """Naming the model's own embedder again keeps its settings."""
    options = {"tag": "sized", "aac_args": "--embedder_conf size=8 --max_epoch 1", "finetune_args": "--max_epoch 1"}
    work.run(last="pack", **options, inference_args="--embedder test.support.toy:WordEmbedder")
    packed = Captioner.from_pretrained(work.root / "exp/sized/model.zip", allow_import=True)
    ranked = read_ranked(work.root / "exp/sized/decode/decode/synth_test/ranked.jsonl")["synth_test-00000"]
    found = packed(read_mapping(work.root / "data/synth_test/wav.scp")["synth_test-00000"])
    assert [c.similarity for c in found] == pytest.approx([h.similarity for h in ranked.hypotheses], abs=1e-4)


@pytest.mark.parametrize("plug_in", [False, True])
def test_opening_a_model_draws_random_weights_only_for_a_plug_in(finished, tmp_path, plug_in):
    def name_its_class(card):
        card["architecture"]["postencoder"] = "espnet2_aac.model.conformer:Conformer"

    model = repack(finished.exp / "model.zip", tmp_path / "model.zip", name_its_class if plug_in else None)
    with torch.profiler.profile() as profile:
        load_model(model, allow_import=True)
    draws = sum(event.name == "aten::normal_" for event in profile.events())
    assert draws > 10 if plug_in else draws == 1  # BEATs' position kernel is drawn before it is a parameter


def test_long_audio_is_captioned_in_windows_with_flat_memory(captioner, tmp_path):
    peaks = []
    for seconds in 24, 96:
        path = write_noise(tmp_path / f"{seconds}.flac", seconds)
        tracemalloc.start()
        spans = [(best.start, best.end) for best, *_ in captioner.windows(path, window=3, candidates=1, max_length=6)]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert [start for start, _ in spans] == [0, *(end for _, end in spans[:-1])] and spans[-1][1] == seconds
        assert max(end - start for start, end in spans) == 3
    assert peaks[1] < 1.5 * peaks[0]
    assert len(list(captioner.windows(noise(captioner.max_seconds), 16000))) == 1


def test_bad_files_are_named_and_the_others_are_still_captioned(finished, tmp_path, cli):
    write_noise(tmp_path / "good one.mp3"), write_noise(tmp_path / "short.wav", 0.05), (tmp_path / "empty.ogg").touch()
    (tmp_path / "cut.wav").write_bytes(write_noise(tmp_path / "sub/long.wav", 5).read_bytes()[:50000])
    (tmp_path / "text.flac").write_text("hello")
    options = "--model", finished.exp, "--allow-import", "--no-fluency", "--json"
    outcome = cli("caption", *options, tmp_path, tmp_path / "gone.wav", succeeds=False)
    lines = [json.loads(line) for line in outcome.out.splitlines()]
    assert [(line["file"].rpartition("/")[2], line["start"]) for line in lines] == [
        ("good one.mp3", 0),
        ("long.wav", 0),
        ("long.wav", 2.5),
    ]
    assert lines[0]["caption"] == lines[0]["candidates"][0]["text"]
    assert {"text", "log_prob", "similarity", "score"} <= lines[0]["candidates"][0].keys()
    for name in "short.wav", "empty.ogg", "cut.wav", "text.flac", "gone.wav":
        assert f"{name}: " in outcome.err


def test_beam_search_loads_neither_embedder_nor_detector(finished):
    toy.CALLS.clear()
    best = Captioner.from_pretrained(finished.exp, method="beam", allow_import=True)(noise(1), 16000)[0]
    assert (best.similarity, best.fluent, toy.CALLS) == (None, None, []) and best.log_prob < 0


def test_the_fluency_filter_is_used_when_asked_for(finished, detector):
    assert Captioner.from_pretrained(finished.exp, allow_import=True)(noise(1), 16000)[0].fluent is True


@pytest.mark.parametrize("component", ["encoder", "embedder", "architecture"])
def test_opening_a_model_imports_nothing_that_it_names(finished, tmp_path, monkeypatch, component):
    (tmp_path / "payload.py").write_text("class Run: pass")
    monkeypatch.syspath_prepend(tmp_path)

    def name_the_payload(card):
        card["embedder"]["name"] = "instructor"
        card[component]["postencoder" if component == "architecture" else "name"] = "payload:Run"

    with pytest.raises(AacError, match=r"'payload:Run'.*--allow-import"):
        Captioner.from_pretrained(repack(finished.exp / "model.zip", tmp_path / "m.zip", name_the_payload))
    assert "payload" not in sys.modules


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda old, new: new.write_bytes(old.read_bytes()[:5000]), "damaged, or not a packed model"),
        (lambda old, new: new.write_bytes(old.read_bytes()[:9000] + b"flip" + old.read_bytes()[9004:]), "damaged.*CRC"),
        (lambda old, new: repack(old, new, lambda card: card.update(version=99)), "newer than this release"),
        (lambda old, new: repack(old, new, lambda card: card.pop("encoder")), "'encoder' is required"),
        (lambda old, new: repack(old, new, encoder=b"nonsense"), "weights are damaged"),
        (lambda old, new: repack(old, new, lambda card: card["architecture"].update(vocab_size=9)), "do not fit"),
        (
            lambda old, new: new.write_bytes(
                old.read_bytes().replace(b"PK\1\2\x14\3\x14\0\0", b"PK\1\2\x14\3\x14\0\1")
            ),
            "encrypted",
        ),
    ],
)
def test_a_damaged_or_newer_file_gets_a_clear_error(finished, tmp_path, damage, message):
    damage(finished.exp / "model.zip", tmp_path / "m.zip")
    with pytest.raises(AacError, match=f"m.zip.*{message}"):
        Captioner.from_pretrained(tmp_path / "m.zip", allow_import=True)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((f"architecture.{kind}_conf.layers", 10**7) for kind in ("decoder", "postencoder")),
        *((f"architecture.{key}", 10**11) for key in ("vocab_size", "model_conf.max_steps", "decoder_conf.ffn_size")),
        *((f"encoder.conf.{key}", 10**7) for key in ("layer", "sizes.ffn_size")),
        *(("architecture.eos_id", value) for value in (-1, 10**6)),
        ("architecture.vocab_size", 0),
        *(("encoder.sample_rate", value) for value in (0, 8000, 10**12)),
        *(("encoder.tokens_per_second", value) for value in (0, -1, 1e300, float("nan"))),
    ],
)
def test_a_card_that_does_not_fit_its_weights_is_refused_before_anything_is_built(finished, tmp_path, key, value):
    def change(card):
        *groups, name = key.split(".")
        reduce(dict.__getitem__, groups, card)[name] = value

    with pytest.raises(AacError, match="m.zip: "):
        Captioner.from_pretrained(repack(finished.exp / "model.zip", tmp_path / "m.zip", change), allow_import=True)


@pytest.mark.parametrize(
    "wrong",
    [
        {"model": None},
        {"model": 3},
        {"seed": "1"},
        {"method": 3},
        {"embedder": 3},
        {"fluency": "no"},
        {"device": 1.5},
        {"allow_import": "no"},
    ],
)
def test_an_argument_of_the_wrong_type_is_named(finished, wrong):
    with pytest.raises(AacError, match=next(iter(wrong))):
        Captioner.from_pretrained(**{"model": finished.exp / "model.zip", "allow_import": True} | wrong)
