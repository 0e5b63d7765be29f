"""Cells that a spreadsheet would run as a formula."""

import pytest

from espnet2_aac.data.captions import format_candidates
from espnet2_aac.data.tables import spreadsheet_name, spreadsheet_text


@pytest.mark.parametrize("cell", ["=1+1.wav", "+a", "-a", "@a", "  =a", "\ta", "\ra", "\n=a", "＝a"])
def test_a_formula_becomes_text(cell):
    assert (spreadsheet_name(cell), spreadsheet_text(cell)) == (f"./{cell}", f"'{cell}")


@pytest.mark.parametrize("cell", ["a=b.wav", " typical.wav", "./=a", "/=a", ""])
def test_other_cells_stay_as_they_are(cell):
    assert spreadsheet_name(cell) == spreadsheet_text(cell) == cell


def test_only_a_raw_table_of_candidates_keeps_formulas():
    rows = [("=a.wav", "-a dog"), (" b.wav", "rain")]
    assert format_candidates(rows) == "file_name,caption_predicted\n./=a.wav,'-a dog\n b.wav,rain\n"
    assert format_candidates(rows, raw=True) == "file_name,caption_predicted\n=a.wav,-a dog\n b.wav,rain\n"
