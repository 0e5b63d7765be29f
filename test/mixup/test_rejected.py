"""The authors' list of rejected mix-ups."""

import json
from pathlib import Path

import pytest

from espnet2_aac.data.datadir import Clip, read_data_dir
from espnet2_aac.errors import AacError
from espnet2_aac.mixup.directory import read_published

REJECTED = "clotho_development_chatgpt_mixups_err.json"
CLIPS = [Clip(name, Path(name), name, ("a sound",)) for name in ("a.wav", "b.wav")]


def publish(folder, names, rejected=None):
    entries = [{"audio_files": names, "chatgpt_mixups": captions} for captions in (["one", "two"], ["three", "four"])]
    (path := folder / "mixups.json").write_text(json.dumps({"dataset": entries}))
    if rejected is not None:
        (folder / REJECTED).write_text(json.dumps(rejected))
    return path


def test_they_are_left_out_and_counted(tmp_path):
    mixups, left_out = read_published(publish(tmp_path, ["a.wav", "b.wav"], [{"idx": [1, 0], "why": "x"}]), CLIPS)
    assert [mixup.caption for mixup in mixups] == ["one", "two", "four"]
    assert left_out == {"were rejected by the authors": 1}


@pytest.mark.parametrize("rejected", [{"idx": [0, 0]}, [{"idx": [0]}], [{"idx": ["0", "1"]}], [[0, 0]]])
def test_another_form_is_refused(tmp_path, rejected):
    with pytest.raises(AacError, match=REJECTED):
        read_published(publish(tmp_path, ["a.wav", "b.wav"], rejected), CLIPS)


def test_the_list_applies_to_every_experiment_that_has_not_trained_without_it(work, tmp_path):
    names = [clip.name for clip in read_data_dir(work.root / "data/synth_train")[:2]]

    def mixups(tag, rejected, last="mixups"):
        path = publish(tmp_path, names, rejected)
        options = {"tag": tag, "mixup_source": "published", "mixup_file": str(path), "mixup_fluency": "false"}
        work.run(last=last, **options)
        return (work.output("mixups", **options).folder / "captions").read_text().count("\n")

    assert mixups("trained", None, last="pretrain") == 4
    assert mixups("new", [{"idx": [0, 0]}]) == 3
    assert mixups("new", [{"idx": [0, 0]}, {"idx": [1, 1]}]) == 2
    assert mixups("trained", [{"idx": [0, 0]}], last="pretrain") == 4


@pytest.mark.parametrize("rejected", [None, []])
def test_the_notes_for_the_results_say_if_the_list_was_not_applied(work, tmp_path, rejected):
    path = publish(tmp_path, [clip.name for clip in read_data_dir(work.root / "data/synth_train")[:2]], rejected)
    options = {"mixup_source": "published", "mixup_file": str(path), "mixup_fluency": "false"}
    work.run("mixups", "mixups", **options)
    notes = (work.output("mixups", **options).folder / "notes").read_text()
    assert ("list of rejected mix-ups was not applied" in notes) == (rejected is None)
