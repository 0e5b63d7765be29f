import json

import pytest

from espnet2_aac import AacError, score_captions

CANDIDATES = ["A dog barks.", "rain falls on a roof", ""]
REFERENCES = [["a dog barks loudly", "a dog is barking"], ["heavy rain falls", "rain on a roof"], ["a bell", "bells"]]


def test_lists_score_as_their_files_do(cli, tmp_path):
    (tmp_path / "c.csv").write_text("file_name,caption_predicted\n0,A dog barks.\n1,rain falls on a roof\n")
    rows = "".join(f"{index},{','.join(texts)}\n" for index, texts in enumerate(REFERENCES[:2]))
    (tmp_path / "r.csv").write_text(f"file_name,caption_1,caption_2\n{rows}")
    words = "--candidates", tmp_path / "c.csv", "--references", tmp_path / "r.csv", "--metrics", "cider_d", "--json"
    expected, found = json.loads(cli("score", *words).out), score_captions(CANDIDATES[:2], REFERENCES[:2], ["CIDEr-D"])
    assert found["cider_d"] == expected["cider_d"] > 0 and found["per_clip"] == list(expected["per_clip"].values())


def test_an_empty_candidate_scores_nothing():
    assert score_captions(CANDIDATES, REFERENCES, "cider_d")["per_clip"][2] == {"cider_d": 0}


@pytest.mark.parametrize(
    ("candidates", "references", "message"),
    [
        ("a dog", REFERENCES, "candidates must be a list"),
        (CANDIDATES, REFERENCES[:2], "each of the 3 candidates"),
        (CANDIDATES, ["a", "b", "c"], r"references\[0\] must be a list"),
        (["a"], [["..."]], "without a word"),
    ],
)
def test_lists_that_do_not_fit_are_refused(candidates, references, message):
    with pytest.raises(AacError, match=message):
        score_captions(candidates, references)
