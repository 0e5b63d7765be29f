import string
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from espnet2_aac.data.captions import lack_spaces, normalize_caption

TYPOGRAPHY = {
    "'": "’‘´ʼ′",
    '"': "“”„«»",
    "-": "‐‑–−\u00ad",
    "...": "…",
    " ": "\u00a0\u2009\u3000—",
    "fi": "ﬁ",
    "a": "ａ",
}


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("  A Walkie-Talkie,\nisn't  ON. ", "a walkietalkie isnt on"),
        ("A dog’s bark—“loud”… 🐕\ufe0f", "a dogs bark loud"),
        ("¿Vo\u0308gel auf der Stra\u200bße?", "vögel auf der straße"),
        ("कुत्ता भौंकता है।", "कुत्ता भौंकता है"),
    ],
)
def test_punctuation_is_deleted_and_letters_stay(caption, expected):
    assert normalize_caption(caption) == expected


@given(st.text(st.characters(max_codepoint=127)))
def test_ascii_loses_its_punctuation_alone_also_beside_other_text(caption):
    words = "".join(character for character in caption.lower() if character not in string.punctuation).split()
    assert normalize_caption(caption) == " ".join(words)
    assert normalize_caption(f"é {caption}") == " ".join(["é", *words])


@given(st.lists(st.sampled_from([("dog", "Dog"), *((k, v) for k, forms in TYPOGRAPHY.items() for v in forms)])))
def test_a_word_processors_text_equals_the_typed_one(pieces):
    assert normalize_caption("".join(set_ for _, set_ in pieces)) == normalize_caption("".join(t for t, _ in pieces))


@given(st.text(), st.sampled_from(["NFC", "NFD"]))
def test_neither_the_unicode_form_nor_a_second_pass_matters(caption, form):
    normalized = normalize_caption(caption)
    assert normalize_caption(unicodedata.normalize(form, caption)) == normalize_caption(normalized) == normalized


def test_chinese_lacks_spaces_until_it_is_split():
    assert lack_spaces(["一只狗在院子里叫"])
    assert not lack_spaces(["一只 狗 在 院子 里 叫", "a dog barks"])
