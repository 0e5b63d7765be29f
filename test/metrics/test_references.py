"""The forms in which `score` takes its references."""

import json

import pytest

from espnet2_aac.data.captions import format_candidates
from espnet2_aac.data.tables import format_csv
from espnet2_aac.metrics.cider import CiderD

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


def test_captions_without_spaces_are_scored_by_character(tmp_path, cli):
    (tmp_path / "r.csv").write_text("file_name,caption\n1.wav,一只狗在院子里叫。\n2.wav,雨水落在屋顶上。\n")
    candidates = "file_name,caption\n1.wav,一只猫在院子里叫\n2.wav,雨水落在屋顶上\n"
    bleu, cider, messages = score(cli, tmp_path, "r.csv", candidates=candidates)
    assert bleu == pytest.approx(14 / 15) and not messages
    references = [["一只狗在院子里叫。"], ["雨水落在屋顶上。"]]
    by_clip = map(CiderD(references).scores, (["一只猫在院子里叫"], ["雨水落在屋顶上"]), references)
    assert 5 < cider == pytest.approx(sum(scores[0] for scores in by_clip) / 2)


def test_names_that_look_like_formulas_join_exactly_even_if_they_differ_only_in_case(tmp_path, cli):
    rows = [("=a.wav", "a dog barks at a cat"), ("=A.wav", "rain falls on a roof"), ("-a.wav", "a bell rings far off")]
    (tmp_path / "r.csv").write_text(format_csv([("file_name", "caption"), *rows]))
    assert "./=A.wav" in (candidates := format_candidates(rows))
    assert score(cli, tmp_path, "r.csv", candidates=candidates)[:2] == pytest.approx((1, 10))
