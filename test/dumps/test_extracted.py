"""`feats_type: extracted`: a data directory's own features, and no audio."""

import os
import shutil

import kaldiio
import numpy as np
import pytest

from espnet2_aac import Captioner
from espnet2_aac.cache.results import bring_up_to_date
from espnet2_aac.config.model import NO_AUDIO
from espnet2_aac.config.training import TrainConfig
from espnet2_aac.corpora import Survey
from espnet2_aac.data.captions import read_candidates
from espnet2_aac.data.datadir import read_mapping
from espnet2_aac.dumps.workspace import Workspace
from espnet2_aac.errors import AacError
from espnet2_aac.recipe.preflight import Preflight
from test.support import tiny
from test.support.work import Work

CAPTIONS = ("a low hum then a hiss", "a high beep then a hum", "a hiss then a high beep")
SETS = {"synth_train": 24, "synth_valid": 6, "synth_test": 6}
SMALL = "--model_conf downsample_stride=1 downsample_kernel=1 --specaug false"
AGAIN = ["format_audio", "check_model", "decode", "rerank", "score"]


def matrices(name, columns=5):
    """The column that is raised tells the caption."""
    rng = np.random.default_rng(list(SETS).index(name))
    return {
        f"{name}{n}": (rng.normal(0, 0.1, (2 + n % 4, columns)) + 3 * np.eye(columns)[n % 3]).astype(np.float32)
        for n in range(SETS[name])
    }


def write_set(work, name, changed=None, columns=5, **options):
    (folder := work.root / "data" / name).mkdir(parents=True, exist_ok=True)
    own = matrices(name, columns)
    kaldiio.save_ark(str(folder / "my.ark"), own | (changed or {}), scp=str(folder / "feats.scp"), **options)
    (folder / "text").write_text("".join(f"{key} {CAPTIONS[n % 3]}\n" for n, key in enumerate(own)))
    return folder


def captions(folder):
    return {row.name: row.captions[0] for row in read_candidates(folder / "captions.csv")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    options = tiny.shell_defaults() | tiny.write_configs(tmp_path_factory.mktemp("configs"))
    own = {"feats_type": "extracted", "mixup_source": "none", "aac_args": SMALL, "finetune_args": "--max_epoch 20"}
    work = Work(tmp_path_factory.mktemp("extracted"), options | own)
    Preflight(work.experiment(), Survey(), None).run()  # before there is any data
    for name in SETS:
        write_set(work, name)
    work.run(last="pack")
    return work


@pytest.fixture
def work(trained, tmp_path):
    return trained.copy_to(tmp_path / "work")


def test_a_model_learns_from_features_alone(trained):
    assert captions(trained.decoded) == {f"synth_test{n}": CAPTIONS[n % 3] for n in range(6)}
    assert os.listdir(trained.root / "dump/extracted/synth_train/shards")[0].endswith(".jsonl")
    assert not {"raw", "feats"} & set(os.listdir(trained.root / "dump")), "nothing is copied"
    assert "only features and no audio" in (trained.decoded / "report.html").read_text()
    assert trained.run(last="pack") == []


def test_a_packed_model_decodes_another_folders_features(trained, tmp_path):
    work = Work(tmp_path, trained.options | {"feats_type": "", "inference_aac_model": str(trained.exp / "model.zip")})
    for name in "synth_valid", "synth_test":
        write_set(work, name)
    work.run()
    assert captions(work.decoded) == captions(trained.decoded)
    write_set(work, "synth_test", columns=4)
    with pytest.raises(AacError, match="have 4 columns, and the model takes 5"):
        work.run()


@pytest.mark.slow
def test_only_changed_values_make_later_stages_stale(work):
    write_set(work, "synth_train")
    assert work.run() == ["format_audio"]
    write_set(work, "synth_test", {"synth_test0": matrices("synth_test")["synth_test1"]})
    assert work.run() == AGAIN
    assert captions(work.decoded)["synth_test0"] == CAPTIONS[1]
    write_set(work, "synth_train", {"synth_train0": np.ones((2, 5), np.float32)})
    with pytest.raises(AacError, match="the data has changed"):
        work.run()


def test_a_change_behind_the_files_size_and_time_is_found_on_reading(work):
    ark = write_set(work, "synth_test") / "my.ark"
    work.run(last="format_audio")
    stat = ark.stat()
    write_set(work, "synth_test", {"synth_test0": np.ones((2, 5), np.float32)})
    os.utime(ark, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(AacError, match="features of synth_test0 have changed.*from stage 3"):
        work.run("decode", "decode", inference_args="--seed 1")
    assert work.run(last="check_model") == AGAIN[:2]


def test_numpy_files_and_a_wav_scp_of_pipes_give_the_same(work):
    folder = work.root / "data/synth_test"
    for key, matrix in (own := matrices("synth_test")).items():
        np.save(folder / f"{key}.npy", np.asfortranarray(matrix, np.float64))
    (folder / "feats.scp").write_text("".join(f"{key} {folder / key}.npy\r\n" for key in own))
    (folder / "wav.scp").write_text("".join(f"{key} sox {key}.flac -t wav - |\n" for key in own))
    assert work.run(last="rerank") == ["format_audio"]


def test_with_audio_beside_the_features_the_report_plays_it(work):
    folder, keys = work.root / "data/synth_test", matrices("synth_test")
    (folder / "wav.scp").write_text("".join(f"{key} {tiny.write_noise(folder / f'{key}.wav')}\n" for key in keys))
    work.run()
    assert "data/synth_test/synth_test0.wav" in (work.decoded / "report.html").read_text()
    (folder / "feats.scp").write_text((folder / "feats.scp").read_text().split("\n", 1)[1])
    with pytest.raises(AacError, match="only one of wav.scp and feats.scp has 'synth_test0'"):
        work.run()


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.full((3, 5), np.nan), "feats.scp, 'synth_test2': its matrix holds NaN"),
        (np.ones((5, 3)), "feats.scp: most matrices have 5 columns, but not those of 'synth_test2'; the first has 3"),
        (np.ones(5), "'synth_test2'.*a vector, not a binary matrix"),
        (np.ones((0, 5)), "'synth_test2'.*the matrix is empty"),
        (np.ones((25, 5)), r"clip synth_test2 \(.*my.ark, 25 rows\): too long"),
    ],
)
def test_a_bad_matrix_is_named(work, matrix, message):
    write_set(work, "synth_test", {"synth_test2": matrix.astype(np.float32)})
    with pytest.raises(AacError, match=message):
        work.run()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("copy-feats {ark} - |", "a shell pipe, which is never run"),
        ("{ark}:12[0:1]", "a range of a matrix"),
        ("{ark}.gone:12", "feats.scp: no such features file: .*my.ark.gone"),
        ("{ark}:3", "'synth_test0'.*my.ark:3: no matrix"),
        ("{ark}:99999", "past the end of the file"),
    ],
)
def test_a_bad_entry_is_named(work, entry, message):
    scp = write_set(work, "synth_test") / "feats.scp"
    entries = read_mapping(scp) | {"synth_test0": entry.format(ark=scp.with_name("my.ark"))}
    scp.write_text("".join(f"{key} {value}\n" for key, value in entries.items()))
    with pytest.raises(AacError, match=message):
        work.run()


def test_sets_must_agree_in_size_and_fill_their_bands(work):
    with pytest.raises(AacError, match=r"data/synth_train: clip synth_train1 .*no multiple of bands \(2\)"):
        work.run(tag="bands", aac_args=f"{SMALL} --encoder extracted --encoder_conf bands=2")
    write_set(work, "synth_valid", columns=6)
    with pytest.raises(AacError, match="data/synth_valid: .* have 6 columns, and the model takes 5"):
        work.run()


def test_a_bad_matrix_of_a_pretraining_set_is_left_out(work):
    folder = write_set(work, "synth_train", {"synth_train0": np.full((2, 5), np.inf, np.float32)})
    (more := folder.with_name("more")).mkdir()
    for name in "my.ark", "text":
        shutil.copy(folder / name, more)
    (more / "feats.scp").write_text((folder / "feats.scp").read_text().replace(str(folder), str(more)))
    write_set(work, "synth_train")
    work.run(last="pretrain", tag="more", pretrain_sets="more")
    assert (work.root / "exp/more/left_out.tsv").read_text().startswith("more\tsynth_train0\t")


class Louder:
    def wave(self, wave, sample_rate):
        return 2 * wave


class Loudness:
    def __init__(self, device):
        pass

    def __call__(self, clip):
        return [float(clip.audio(16000).std())] * len(clip.texts)


def test_what_needs_audio_says_so(work, cli):
    def preflight(**changes):
        Preflight(work.experiment(tag="other", **changes), Survey(), None).run()

    with pytest.raises(AacError, match="mix-ups are made of audio.*--mixup_source none"):
        preflight(mixup_source="rule")
    with pytest.raises(AacError, match="mix-ups are made of audio"):
        work.run("mixups", "mixups", mixup_source="rule")
    with pytest.raises(AacError, match="acts on the wave.*extracted reads no audio"):
        preflight(aac_args=f"{SMALL} --augmentations {__name__}:Louder")
    with pytest.raises(AacError, match="audio of 'synth_test0' is needed.*has features but no audio"):
        work.run(inference_args=f"--rerank_conf {__name__}:Loudness=1")
    with pytest.raises(AacError, match="has features but no audio.*give --feats_type extracted"):
        work.run(tag="audio", feats_type="")
    with pytest.raises(AacError, match="cannot caption audio"):
        Captioner.from_pretrained(work.exp / "model.zip", allow_import=True)


def test_a_set_without_features_says_so(finished, tmp_path):
    work = finished.copy_to(tmp_path / "work")
    with pytest.raises(AacError, match="synth_train: has no feats.scp"):
        work.run(tag="other", feats_type="extracted", mixup_source="none")


def test_a_set_whose_every_matrix_may_be_bad_and_is_has_no_clips(tmp_path):
    write_set(Work(tmp_path, {}), "synth_test", dict.fromkeys(matrices("synth_test"), np.full((2, 5), np.nan)))

    def dump():
        return Workspace(tmp_path, TrainConfig(), bad_shares={"synth_test": 1}).recorded("synth_test", NO_AUDIO)

    bring_up_to_date(lambda: [dump()])
    assert dump().clips == {} and len(dump().problems) == 6
