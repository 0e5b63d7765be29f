"""The forms in which `score` takes its references."""

import json

import pytest

CANDIDATES = "file_name,caption_predicted\n1.wav,a dog's bark is heard\n2.wav,Vögel sing in the trees\n"
FORMS = {
    "typeset.csv": "file_name,caption\n1.wav,A dog’s “bark” is heard…\n2.wav,Vo\u0308gel sing — in the trees\n",
    "dashes.csv": "file,caption_1,caption_2\n./1.wav,a dogs bark is heard,-\n.\\2.wav,vögel sing in the trees,–\n",
    "text": "1 a dog's bark is heard\n2 Vögel sing in the trees\n",
    "captions": "utt1 a dog's bark is heard\nutt2 Vögel sing in the trees\n",
    "audiocaps.csv": "youtube_id,start_time,caption\n1,0,a dog's bark is heard\n2,30,Vögel sing in the trees\n",
}


def score(cli, folder, references, *options, candidates=CANDIDATES):
    (folder / "system.csv").write_text(candidates)
    files = "--candidates", folder / "system.csv", "--references", folder / references
    outcome = cli("score", *files, "--metrics", "bleu_1", "cider_d", "--json", *options)
    record = json.loads(outcome.out)
    return record["bleu_1"], record["cider_d"], outcome.err


@pytest.mark.parametrize("name", FORMS)
def test_the_same_words_get_full_marks(tmp_path, cli, name):
    (tmp_path / name).write_text(FORMS[name])
    (tmp_path / "utt2name").write_text("utt1 1.wav\nutt2 2.wav\n")
    candidates = CANDIDATES.replace("2.wav", "Y2_30.000_40.000.wav") if name == "audiocaps.csv" else CANDIDATES
    assert score(cli, tmp_path, name, candidates=candidates)[:2] == pytest.approx((1, 10))


def test_references_in_another_encoding_join_candidates_in_utf8(tmp_path, cli):
    (tmp_path / "r.csv").write_text(CANDIDATES.replace("_predicted", ""), "utf-16")
    assert score(cli, tmp_path, "r.csv", "--encoding", "utf-16")[:2] == pytest.approx((1, 10))


def test_captions_without_spaces_get_a_warning(tmp_path, cli):
    table = "file_name,caption\n1.wav,一只狗在院子里叫{0}\n2.wav,雨水落在屋顶上{0}\n"
    (tmp_path / "r.csv").write_text(table.format("。"))
    bleu, _, messages = score(cli, tmp_path, "r.csv", candidates=table.format(""))
    assert bleu == pytest.approx(1) and "count words between spaces" in messages
