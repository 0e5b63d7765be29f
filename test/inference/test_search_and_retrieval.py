import json

import numpy as np
import pytest
import soundfile

from espnet2_aac import Captioner
from espnet2_aac.recipe.scoring import retrieval_figures, write_results
from test.support.media import dither, sweep, write_video
from test.support.tiny import write_noise


def test_search_ranks_by_similarity_and_encodes_only_what_is_new(finished, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    files = [write_noise(tmp_path / f"audio/{seed}.wav", seconds, seed=seed) for seed, seconds in enumerate([1, 2, 6])]
    captioner = Captioner.from_pretrained(finished.exp / "model.zip", allow_import=True)
    expected, encoded, embed = captioner.score(files[0], ["a hiss"])[0].similarity, [], Captioner.embed_audio
    monkeypatch.setattr(Captioner, "embed_audio", lambda self, clips: encoded.extend(clips) or embed(self, clips))

    def search(model="model.zip", **options):
        encoded.clear()
        words = "--model", finished.exp / model, "--allow-import", "--json"
        return list(map(json.loads, cli("search", "A hiss", tmp_path / "audio", *words, **options).out.splitlines()))

    hits = search()
    assert len(hits) == len(encoded) == 4 and hits == sorted(hits, key=lambda hit: -hit["similarity"])
    assert [h["similarity"] for h in hits if h["file"] == str(files[0])] == pytest.approx([expected], abs=1e-5)
    assert search() == hits and not encoded

    entry = next((tmp_path / "cache").rglob("*.json"))
    entry.write_text(entry.read_text().replace("0.", "1.", 1))
    assert search() == hits and len(encoded) == 1
    assert search("pretrain") != hits and len(encoded) == 4
    write_noise(files[0], seed=9), (tmp_path / "audio/empty.wav").touch()
    assert len(search(succeeds=False)) == 4 and len(encoded) == 1


def test_hits_have_their_true_times_and_silence_is_none(finished, tmp_path, cli):
    late = write_video(tmp_path / "late.mp4", {6: sweep(2, 16000)})
    soundfile.write(tmp_path / "silence.wav", dither(1), 16000)
    [hit] = cli("search", "a tone", tmp_path, "--model", finished.exp / "model.zip", "--allow-import").out.splitlines()
    assert hit.split("\t")[1:] == [str(late), "5.9-8.0 s"]


def test_retrieval_figures_by_hand():
    similarities = np.tile(-np.arange(12.0), (4, 1))  # the relevant clips rank 1st, 2nd, 10th and 11th
    figures = {"recall_at_1": 1 / 4, "recall_at_5": 2 / 4, "recall_at_10": 3 / 4, "map_at_10": (1 + 0.5 + 0.1) / 4}
    assert retrieval_figures(similarities, [0, 1, 9, 10]) == pytest.approx(figures)
    assert retrieval_figures(np.zeros((1, 12)), [0])["recall_at_10"] == 0


def test_stage_12_retrieves_as_the_python_api_does(work):
    assert work.run(retrieval="true") == ["score"]
    experiment = work.experiment(retrieval="true")
    clips, captioner = (
        experiment.workspace.clips("synth_test"),
        Captioner.from_pretrained(work.exp / "model.zip", allow_import=True),
    )
    texts = captioner.embed_text([text for clip in clips for text in clip.captions])
    relevant = [index for index, clip in enumerate(clips) for _ in clip.captions]
    expected = retrieval_figures(texts @ captioner.embed_audio([clip.path for clip in clips]).T, relevant)
    stored = json.loads((work.decoded / "retrieval.json").read_text())
    assert {key: stored[key] for key in expected} == pytest.approx(expected)
    assert f"mAP@10 {100 * expected['map_at_10']:.1f}." in write_results(experiment)
