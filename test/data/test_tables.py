import csv
import io
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from espnet2_aac.data.captions import format_candidates, read_candidates, read_references
from espnet2_aac.data.tables import MAX_TABLE_BYTES
from espnet2_aac.errors import AacError

EXPECTED = {" a, b; c.wav": ("A dog barks, twice", 'It says "woof"'), "é#.wav": ("Rain; wind", "Water")}
printable = st.characters(exclude_categories=["Cs", "Cc", "Zl", "Zp", "Cf"])


def table(rows, header=("file_name", "caption_1", "caption_2"), **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows([header, *rows])
    return buffer.getvalue()


def read(tmp_path, text, encoding=None):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return {row.name: row.captions for row in read_references(tmp_path / "t.csv", encoding)}


ROWS = [(name, *captions) for name, captions in EXPECTED.items()]
VARIANTS = {
    "clean": table(ROWS),
    "semicolons": table(ROWS, delimiter=";"),
    "tabs": table(ROWS, delimiter="\t"),
    "byte-order mark": "\ufeff" + table(ROWS, quoting=csv.QUOTE_ALL),
    "letter case": table(ROWS, ("File Name", "CAPTION_1", "Caption 2")),
    "optional column": table(ROWS, ("file_name", "caption_1", "caption_2 (optional)")),
    "blank rows": table([(), ROWS[0], ("", "", ""), ROWS[1], ()]),
    "title": "Captions, by file name;;\n\n" + table(ROWS, delimiter=";"),
    "separator line": "sep=;\n" + table(ROWS, delimiter=";"),
    "column order": table([row[::-1] for row in ROWS], ("caption_2", "caption_1", "file_name")),
    "old mac line ends": table(ROWS, lineterminator="\r"),
    "empty columns": table([("", *row, "") for row in ROWS], ("", "file_name", "caption_1", "caption_2", "")),
    "long": table(
        [(7, caption, name) for name, both in EXPECTED.items() for caption in both], ("id", "caption", "file_name")
    ),
    "pandas' row numbers": table(
        [(n, *row) for n, row in enumerate(ROWS)], ("", "file_name", "caption_1", "caption_2")
    ),
    "cells without a word": table(
        [(*ROWS[0], "-"), (*ROWS[1], "…")], ("file_name", "caption_1", "caption_2", "caption_3")
    ),
    "placeholders": table([(*ROWS[0], "N/A"), (*ROWS[1], "nan")], ("file_name", "caption_1", "caption_2", "caption_3")),
    "wrapped cell": table([(ROWS[0][0], "A dog barks,\ntwice", ROWS[0][2]), ROWS[1]]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_as_people_save_it_gives_the_same_data(tmp_path, variant):
    assert read(tmp_path, VARIANTS[variant]) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("a,b\n1,2\n", "no header line with the columns file_name and caption"),
        ("file_name,caption\n", "no rows"),
        ("file_name,caption\na.wav,rain, then wind\n", "line 2: more cells than columns"),
        ('file_name,caption\na.wav,ok\nb.wav,"rain\nc.wav,wind\n', "line 3: a quotation mark is unpaired"),
        ("file_name,caption\n\na.wav,\n", "line 3: 'a.wav' has no caption"),
        ("file_name,caption\n,rain\n", "line 2: the file name is empty"),
        ("id,youtube_id,caption\n1,v,a soft\nclick\n", "line 3: .*'youtube_id'. If this line is the rest of the row"),
        ("file_name,caption\na.wav,ra\0in\n", "line 2: .*a NUL character"),
        ("file_name,caption,Caption\na,b,c\n", "'caption' is there twice"),
        ("file_name,caption\na.wav," + "x" * 1001, "over the limit of 1000"),
        ("file_name,caption\né.wav,rain\n".encode("cp1252"), "line 2: not UTF-8.*--encoding"),
        ("file_name,caption\na.wav,rain\n".encode("utf-16-le"), "line 1: not UTF-8.*--encoding"),
        ("file_name,caption,\na.wav,rain, then wind\n", "line 2: ' then wind' is in a column without a name"),
        ("file_name,caption,\na.wav,rain hits 1,000\n", "line 2: '000' is in a column without a name"),
        ('file_name,caption\na.wav,"rain\nb.wav,a pipe of 2"\n', "line 2: a quotation mark .* up to line 3"),
        ('file_name, caption\na.wav, "rain\nb.wav, a pipe of 2"\n', "line 2: a quotation mark .* up to line 3"),
        ('caption;id\n"rain;7\na pipe of 2";8\n', "line 2: a quotation mark .* up to line 3"),
        ("b.wav,wind\nfile_name,caption\na.wav,rain\n", "line 1: this looks like a row, but the header is in line 2"),
        ("file_name,caption,notes\na.wav,rain, then wind\n", "line 2: ' then wind' looks like the rest of the caption"),
        ("file_name,caption_1,caption_2 (Ann)\na,rain,a strong wind\n", "line 2: the column 'caption_2_ann' may hold"),
        ("file_name,caption\na.wav,-\n", "line 2: 'a.wav' has no caption"),
    ],
)
def test_a_bad_table_is_named_with_the_cause(tmp_path, text, message):
    with pytest.raises(AacError, match=f"t.csv.*{message}"):
        read(tmp_path, text)


@pytest.mark.parametrize("caption", ["rain,\nthen, far off, wind", "a swarm of\n1,000 bees"])
def test_a_wrapped_cell_with_commas_is_one_caption(tmp_path, caption):
    assert read(tmp_path, f'file_name,caption\na.wav,"{caption}"\n') == {"a.wav": (caption.replace("\n", " "),)}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "mac-roman"])
def test_a_named_encoding_reads_what_is_not_utf8(tmp_path, encoding):
    assert read(tmp_path, table(ROWS).encode(encoding), encoding) == read(tmp_path, table(ROWS), encoding) == EXPECTED
    with pytest.raises(AacError, match="'windows' is no known encoding"):
        read(tmp_path, table(ROWS).encode(encoding), "windows")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file_name,caption,text\na,rain,wind\n", "line 2: the column 'text' is ignored, here with 'wind'"),
        ("Mine, v2\nfile_name,caption\na,rain\n", "line 2: this is the header, so 'Mine, v2' above it is not read"),
    ],
)
def test_words_that_are_not_read_are_named_with_their_line(tmp_path, warnings, text, message):
    assert {caption for captions in read(tmp_path, text).values() for caption in captions} == {"rain"}
    assert len(warnings) == 1 and message in warnings[0]


@given(
    st.lists(st.lists(st.sampled_from(["", "", "", '"', ",", "\n"]), min_size=4, max_size=4), min_size=1, max_size=5)
)
@example([["", '"', "", ""], ["", "", "", '"']])
def test_stray_marks_never_drop_a_word_or_move_it_to_another_file(tmp_path_factory, rows):
    lines = [f"{a}f{n}.wav,{b}first{n}{c} second{n}{d}" for n, (a, b, c, d) in enumerate(rows)]
    try:
        found = read(tmp_path_factory.mktemp("table"), "\n".join(["file_name,caption,", *lines]))
    except AacError as error:
        assert ", line " in str(error)
    else:
        for n in range(len(rows)):
            own = [" ".join(captions) for name, captions in found.items() if f"f{n}.wav" in name]
            assert re.findall(r"\w+", *own) == [f"first{n}", f"second{n}"]


@pytest.mark.parametrize("start", ["30", "30.000", "3e1", "3.00E+01"])
def test_a_start_time_may_be_written_as_spreadsheets_do(tmp_path, start):
    (tmp_path / "t.csv").write_text(f"youtube_id,start_time,caption\nv,{start},rain\n")
    assert read_references(tmp_path / "t.csv")[0].excerpt.start_seconds == 30


def test_a_table_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "t.csv").open("wb") as stream:
        stream.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(AacError, match="over the limit of 200 MB"):
        read_references(tmp_path / "t.csv")


@given(
    names=st.lists(st.text(printable, min_size=1).filter(str.strip), min_size=1, unique=True),
    separator=st.sampled_from(",;\t"),
)
def test_any_name_survives_byte_for_byte(tmp_path_factory, names, separator):
    folder = tmp_path_factory.mktemp("table")
    assert list(read(folder, table([(name, "a", "b") for name in names], delimiter=separator))) == names
    (folder / "out.csv").write_text(format_candidates((name, "rain") for name in names))
    assert [row.name for row in read_candidates(folder / "out.csv")] == names


@given(st.text(',;\t"\n\r ax\0'))
def test_any_text_is_read_or_refused_but_never_crashes(tmp_path_factory, body):
    try:
        assert all(read(tmp_path_factory.mktemp("table"), "file_name,caption\n" + body).values())
    except AacError as error:
        assert "t.csv" in str(error)
