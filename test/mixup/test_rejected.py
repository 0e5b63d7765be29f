"""The authors' list of rejected mix-ups."""

import json
import shutil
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


def test_mixups_made_without_the_list_are_kept_with_a_warning_and_others_follow_it(work, tmp_path, caplog):
    names = [clip.name for clip in read_data_dir(work.root / "data/synth_train")[:2]]

    def stage_6(rejected):
        path = publish(tmp_path, names, rejected)
        options = {"mixup_source": "published", "mixup_file": str(path), "mixup_fluency": "false"}
        return work.run("mixups", "mixups", **options), (
            work.output("mixups", **options).folder / "captions"
        ).read_text().count("\n")

    assert stage_6(None) == (["mixups"], 4)
    assert stage_6([{"idx": [0, 0]}]) == ([], 4) and "delete that folder" in caplog.text
    shutil.rmtree(work.root / "data/mixup_published")
    assert stage_6([{"idx": [0, 0]}]) == (["mixups"], 3)
    assert stage_6([{"idx": [0, 0]}, {"idx": [1, 1]}]) == (["mixups"], 2)
