import csv

import numpy as np
import pytest

from monai_ext.errors import InputError
from monai_ext.io.tables import read_csv, write_csv


def test_write_csv_escapes_formulas_reversibly(tmp_path):
    cases = ["=1+1", "+a", "-1+2", "@x", " =1", "\tx", "'=1", "'quoted", 'é,"b"\nc', "-3", "007"]
    write_csv(
        tmp_path / "a.csv", [{"case": case, "hu": np.float32(-2.5)} for case in cases], ["case", "hu", "note"]
    )
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        stored = list(csv.reader(file))[1:]
    assert [row[0] for row in stored] == ["'" + case for case in cases[:7]] + cases[7:]
    assert {row[1] for row in stored} == {"-2.5"}
    assert read_csv(tmp_path / "a.csv") == [{"case": case, "hu": "-2.5", "note": ""} for case in cases]


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfcase,dice,\r\n\r\na,0.5,\r\n,,\r\n",
        b"case;dice\na;0,5\n",
        b"case, dice\na, 0.5",
        b"case\tdice\na\t0.5",
        b"My scores,\ncase,dice\na,0.5\n",
    ],
)
def test_read_csv_accepts_spreadsheet_dialects(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content)
    assert read_csv(tmp_path / "a.csv") == [{"case": "a", "dice": "0.5"}]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"", "empty"),
        (b"case,dice\na,0,5\n", "line 2 has 3 cells"),
        (b"case,dice\na\n", "line 2 has 1 cells"),
        (b"case,case\na,b\n", "two columns"),
        (b"case,dice\n\xe9,1\n", "UTF-8"),
    ],
)
def test_read_csv_rejects_ambiguous_table(tmp_path, content, expected_error):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=expected_error):
        read_csv(tmp_path / "a.csv")


@pytest.mark.parametrize("title_rows", ["", "sep=;\n", "Scores, final;;\nMade by:;;\n\n"])
def test_read_csv_ignores_titles_case_and_whitespace(tmp_path, title_rows):
    (tmp_path / "a.csv").write_text(f"{title_rows}Case ;ORGAN;Surface Dice\na ;liver ;0,5 \n")
    assert read_csv(tmp_path / "a.csv") == [{"case": "a", "organ": "liver", "surface_dice": "0.5"}]
