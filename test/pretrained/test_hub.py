"""Fetching from a hub that lists nothing, into empty and half-filled caches."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download

from espnet2_aac import Asset
from espnet2_aac.config.model import RELEASED_MODEL
from espnet2_aac.corpora import Survey
from espnet2_aac.errors import AacError
from espnet2_aac.model_io.tokenizer import CaptionTokenizer
from espnet2_aac.pretrained import hub_layouts
from espnet2_aac.pretrained.hub import fetch, hub_asset, is_here
from espnet2_aac.recipe.preflight import Preflight
from espnet2_aac.text_models import EMBEDDERS
from espnet2_aac.text_models.fluency import FluencyDetector
from test.support import hub as stand_ins
from test.support import shell, toy
from test.support.servers import serve

EMBEDDER, BERT = "hkunlp/instructor-xl", "google-bert/bert-base-uncased"
WORDS = ["a", "dog", "barks", "rain"]
SENTENCE = hub_layouts.sentence_model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    detector, bert = stand_ins.write_detector(root / "fense")
    return detector, {EMBEDDER: stand_ins.write_instructor(root / "instructor", WORDS, 384), BERT: bert}


@pytest.fixture
def hub(models, tmp_path, monkeypatch, caplog):
    """This process's hub, with an empty cache."""
    caplog.set_level("INFO", "espnet2_aac")
    with serve(hub := stand_ins.Hub(dict(models[1]), {"bert-base-uncased": BERT})) as address:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        hub.address = address
        yield hub


def embed(model):
    return EMBEDDERS.build("sentence_transformers", {"model": str(model)}, "cpu")(["a dog barks", "rain"])


def cache_as_another_program_would(hub, repo, name=None, but=()):
    for path in hub.repos[repo].rglob("*"):
        if path.is_file() and path.name not in but:
            hf_hub_download(name or repo, str(path.relative_to(hub.repos[repo])))


@pytest.mark.slow
def test_caption_fetches_a_release_its_embedder_and_the_detectors_parts_and_then_needs_no_hub(shared, models, tmp_path):
    detector, repos = models
    bart = stand_ins.write_tokenizer(tmp_path / "bart", [f"w{index}" for index in range(4, 50265)])
    repos = repos | {RELEASED_MODEL: shared / "reference/released", "facebook/bart-base": bart}
    (tmp_path / "fense").mkdir()
    shutil.copy(detector, tmp_path / "fense")
    command = [sys.executable, "-m", "espnet2_aac.bin.main", "caption", "--model", "old-name", "--json"]

    with serve(hub := stand_ins.Hub(repos, {"old-name": RELEASED_MODEL})) as address:
        env = {k: v for k, v in (shell.environment() | stand_ins.environment(address, tmp_path)).items() if v}

        def caption():
            hub.requests.clear()
            audio = shared / "reference/audio/dog.wav"
            result = subprocess.run([*command, audio], env=env, capture_output=True, text=True, check=False)
            assert result.returncode == 0, result.stderr
            return result

        first = caption()
        best = json.loads(first.stdout)["candidates"][0]
        assert best["text"].startswith("w102 w2335")  # BART's tokens for "a dog"
        assert best["fluent"] is True and best["similarity"] is not None
        announced = {line.split()[1] for line in first.stderr.splitlines()}
        assert announced == {"old-name", "facebook/bart-base", EMBEDDER, BERT}
        assert f"{EMBEDDER}/2_Dense/model.safetensors" in hub.downloaded
        assert f"{BERT}/model.safetensors" not in hub.downloaded
        assert not [path for _, path in hub.requests if path.startswith(("/api/models", "/bert-base-uncased"))]

        second = caption()
        assert (second.stdout, second.stderr, hub.requests) == (first.stdout, "", [])


def test_an_asset_knows_its_size_before_any_weights_are_fetched(hub):
    asset, folder = hub_asset(EMBEDDER, SENTENCE), hub.repos[EMBEDDER]
    whole = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    assert asset.missing_bytes() == whole - (folder / "modules.json").stat().st_size
    assert hub.downloaded == {f"{EMBEDDER}/modules.json"} and not is_here(EMBEDDER, SENTENCE)
    asset.fetch()
    hub.requests.clear()
    assert asset.missing_bytes() == 0 and is_here(EMBEDDER, SENTENCE)
    np.testing.assert_array_equal(embed(EMBEDDER), embed(folder))
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "message"),
    [("no/such", "nor to be had from the Hugging Face hub"), (BERT, "it has no modules.json"), ("a/b/c", "no such")],
)
def test_what_cannot_be_had_is_named(hub, name, message):
    with pytest.raises(AacError, match=f"{name}: .*{message}"):
        hub_asset(name, SENTENCE).missing_bytes()


def test_a_busy_hub_is_waited_for(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    statuses = [429, 503]
    hub.fail = lambda *_: statuses.pop() if statuses else None
    assert (fetch(EMBEDDER, SENTENCE) / "model.safetensors").is_file()


def test_weights_in_shards_are_all_fetched(hub, tmp_path):
    from transformers import T5EncoderModel

    folder = hub.repos["my/sharded"] = shutil.copytree(hub.repos[EMBEDDER], tmp_path / "sharded")
    (folder / "model.safetensors").unlink()
    T5EncoderModel.from_pretrained(hub.repos[EMBEDDER]).save_pretrained(folder, max_shard_size=2000)
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    np.testing.assert_array_equal(embed("my/sharded"), embed(hub.repos[EMBEDDER]))


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "1_Pooling/config.json"])
def test_a_download_that_broke_off_is_not_taken_for_whole(hub, name):
    hub.fail = lambda method, asked: 403 if (method, asked) == ("GET", name) else None
    with pytest.raises(AacError, match="403"):
        fetch(EMBEDDER, SENTENCE)
    assert not is_here(EMBEDDER, SENTENCE)
    hub.fail = lambda *_: None
    np.testing.assert_array_equal(embed(EMBEDDER), embed(hub.repos[EMBEDDER]))


def test_offline_a_cache_without_the_vocabulary_is_refused(hub, monkeypatch):
    cache_as_another_program_would(hub, EMBEDDER, but=["tokenizer.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(AacError, match="HF_HUB_OFFLINE is set"):
        embed(EMBEDDER)


@pytest.mark.parametrize("name", ["sentence_bert_config.json", "tokenizer_config.json"])
def test_a_cache_that_lacks_settings_is_completed_or_else_refused(hub, monkeypatch, name):
    cache_as_another_program_would(hub, EMBEDDER, but=[name])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(AacError, match=f"lacks {name}"):
        fetch(EMBEDDER, SENTENCE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert (fetch(EMBEDDER, SENTENCE) / name).exists()


def test_offline_a_whole_cache_of_another_program_is_used(hub, monkeypatch, caplog):
    cache_as_another_program_would(hub, EMBEDDER)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_array_equal(embed(EMBEDDER), embed(hub.repos[EMBEDDER]))
    assert "added_tokens.json" in caplog.text  # nothing in the cache says that the hub has none


@pytest.mark.parametrize("symlinks", [True, False])
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json"])
def test_a_download_with_the_wrong_bytes_is_refused_and_not_cached(hub, monkeypatch, name, symlinks):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not symlinks)
    hub.corrupt = {name}
    with pytest.raises(AacError, match=f"{name} .*checksum"):
        fetch(EMBEDDER, SENTENCE)
    assert not is_here(EMBEDDER, SENTENCE)
    hub.corrupt = set()
    assert (fetch(EMBEDDER, SENTENCE) / name).read_bytes() == (hub.repos[EMBEDDER] / name).read_bytes()


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json"])
def test_wrong_bytes_that_another_program_cached_are_fetched_again(hub, name):
    hub.corrupt = {name}
    cache_as_another_program_would(hub, EMBEDDER)
    hub.corrupt = set()
    assert (fetch(EMBEDDER, SENTENCE) / name).read_bytes() == (hub.repos[EMBEDDER] / name).read_bytes()


def test_a_cached_file_is_hashed_again_only_once_it_has_changed(hub, monkeypatch):
    weights = fetch(EMBEDDER, SENTENCE) / "model.safetensors"
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        fetch(EMBEDDER, SENTENCE)
    weights.write_bytes(b"edited")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(AacError, match="HF_HUB_OFFLINE"):
        fetch(EMBEDDER, SENTENCE)
    assert [path.read_bytes() for path in weights.parents[2].glob("blobs/*.wrong*")] == [b"edited"]


def test_a_folder_without_the_vocabulary_gives_no_blank_tokenizer(models, tmp_path):
    shutil.copy(models[1][BERT] / "config.json", tmp_path)
    with pytest.raises(AacError, match="no vocabulary"):
        CaptionTokenizer.from_pretrained(str(tmp_path))


def test_the_detector_finds_bert_cached_under_its_old_name(hub, models, monkeypatch):
    cache_as_another_program_would(hub, BERT, "bert-base-uncased")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert FluencyDetector(str(models[0]))(["a dog", "a zzz"]) == [True, False]


class FetchedEmbedder(toy.WordEmbedder):
    """A plug-in that declares a file of a petabyte, or of `size` bytes."""

    def __init__(self, device, path, size=10**15):
        open(path).close()
        super().__init__(device)

    @staticmethod
    def assets(conf):
        path = Path(conf["path"])
        return [Asset(path.name, path.parent, lambda: 0 if path.exists() else conf["size"], path.touch)]


def test_stage_1_fetches_nothing_large_until_every_problem_is_mended(hub, work):
    experiment = work.experiment(tag="new", aac_args="--embedder instructor")
    with pytest.raises(AacError, match="no Clotho"):
        Preflight(experiment, Survey(["no Clotho"]), None).run()
    assert hub.downloaded == {f"{EMBEDDER}/modules.json"}
    Preflight(experiment, Survey(), None).run()
    assert is_here(EMBEDDER, SENTENCE)


def test_stage_1_counts_and_fetches_what_a_plug_in_declares(work, tmp_path):
    options = f"--embedder {__name__}:FetchedEmbedder --embedder_conf path={tmp_path}/weights"
    with pytest.raises(AacError, match=r"1000000\.\d GB of disk"):
        Preflight(work.experiment(tag="new", aac_args=options), Survey(), None).run()
    assert not (tmp_path / "weights").exists()
    Preflight(work.experiment(tag="new", aac_args=f"{options} size=5"), Survey(), None).run()
    assert (tmp_path / "weights").exists()
