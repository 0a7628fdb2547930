"""Delimited text must give the cells and the lines that Python's csv module finds."""

import csv
import io

import numpy as np
import pytest

from fedmerit.core.errors import InputError
from fedmerit.data.reading.by_cell import read_lines
from fedmerit.data.reading.delimited import Records, read_delimited
from fedmerit.data.settings import Dialect

USUAL = ["1", "2.5", "a b", "", "é", '"q"', '""', "x^", "#", "c "]
ODD = [" a", '"a', 'a"b', '"a""b"', ' " a"', '"a\nb"', '"a,b"', "\0", "\ufeff", '"a"b', "\x0c"]


def text_of(random, separator):
    width, lines = random.integers(2, 5), []
    for _ in range(random.integers(1, 9)):
        count = max(0, width + random.choice([0, 1, -1, -9], p=[0.7, 0.13, 0.12, 0.05]))
        pools = [ODD if random.random() < 0.15 else USUAL for _ in range(count)]
        lines.append(separator.join(pool[random.integers(len(pool))] for pool in pools))
    return "\n".join(lines) + "\n" * random.choice([0, 1, 1, 1, 2])


def by_line(text, separator):
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = {}, 1
    for row in reader:
        rows[line], line = row, reader.line_num + 1
    return {line: row for line, row in rows.items() if row}


def found(records):
    rows = ([cell for cell in row if cell is not None] for row in records.cells(9).rows())
    return dict(zip(records.lines.tolist(), rows, strict=True))


@pytest.mark.parametrize("separator", [",", ";", "|", "\t", "§", "\\"])
def test_cells_and_lines_equal_those_of_the_csv_module(separator):
    random, compared = np.random.default_rng(ord(separator)), 0
    for _ in range(100):
        text = text_of(random, separator)
        try:
            expected = by_line(text, separator)
        except csv.Error:
            with pytest.raises(InputError, match="quotation mark is not closed"):
                Records(text, separator, "file")
            continue
        assert found(Records(text, separator, "file")) == expected, text
        compared += 1
    assert compared > 50


@pytest.mark.parametrize("separator", [",", " ", "§"])
def test_lines_read_one_a_line_never_affect_each_other(separator):
    random = np.random.default_rng(ord(separator))
    lines = "\n".join(text_of(random, separator) for _ in range(20)).split("\n")
    together = found(Records.one_a_line(lines, separator, "file"))
    for number, line in enumerate(lines, start=1):
        assert together.get(number) == found(Records.one_a_line([line], separator, "file")).get(1)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('a,b\n"x\n\ny",1\n\n' + "1,2\n" * 3000 + "1,2,3\n", 3006),
        ('a,b\r\n"x\r\ny",5\'10"\r\n\r\n1,"2\r\n3,"4"\r\n', 5),
    ],
    ids=["long", "unclosed"],
)
def test_errors_count_blank_lines_and_those_inside_cells(text, line):
    with pytest.raises(InputError, match=f"line {line}:"):
        read_delimited(text.encode(), Dialect(), "file")


@pytest.mark.parametrize(
    ("text", "separator"),
    [
        ("Made on 1 May, 2024\nweight, kg;y\n1,5;a\n2,5;b\n", "semicolon"),
        ("name;y\nSmith, J, Dr;1\nJones, A, Ms;0\n", "semicolon"),
        ("x,tags,y\n1,a|b,0\n2,c|d,1\n3,e|f\n", "comma"),
        ("Ward export\nseen at,y\n2020-01-01 10:00,5\n2020-01-02 11:00,6\n", "comma"),
        ("x y\n1,5 2,5\n3,5 1,25\n", "space"),
        ('x\ty\n"a,b,c"\t1\n"d,e,f"\t2\n', "tab"),
    ],
)
def test_marks_inside_cells_do_not_pass_for_the_separator(text, separator):
    assert read_delimited(text.encode(), Dialect(), "file").reading["separator"] == separator


def test_a_long_line_does_not_hide_a_short_one():
    for text in ("a,b,c\n1,2,3,\n4,5\n", "a,b,c\n4,5\n1,2,3,", "a,b,c\n1,2,3,4\n4,5\n"):
        assert ("4", "5", None) in Records(text, ",", "file").cells(3).rows()


def test_too_many_columns_are_refused_before_reading():
    with pytest.raises(InputError, match="100,000 columns"):
        read_delimited(b",".join([b"a"] * 100_000), Dialect(), "file")


def test_an_accent_far_down_a_file_is_seen():
    for encoding in ("utf-8", "cp1252"):
        content = ("x,y\n" + "1,Bern\n" * 50_000 + "2,Zürich\n").encode(encoding)
        assert read_delimited(content, Dialect(), "file").cells[-1, 1] == "Zürich"


def test_no_row_of_a_private_site_is_refused_for_its_width():
    dialect = Dialect(by_cell=True, columns=("x", "y"))
    grid = read_lines(b"1," * 6000 + b"\n2,b\n", dialect, "file")
    assert grid.cells.rows() == [("", ""), ("2", "b")]
