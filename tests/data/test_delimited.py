"""Polars reads whole rows, and the csv module everything else. They must never differ."""

import numpy as np
import pytest

from fedmerit.core.errors import InputError
from fedmerit.data.reading.delimited import _any_rows, _full_rows

USUAL = ["1", "2.5", "a b", "", "é", '"q"', '""', "x^", "#", "c "]
ODD = [" a", '"a', 'a"b', '"a""b"', '"a" ', '"a\nb"', '"a,b"', "\0", "\ufeff", " ", "\x0c", "\t"]


def text_of(random, separator):
    width, lines = random.integers(2, 5), []
    for _ in range(random.integers(1, 7)):
        count = max(0, width + random.choice([0, 1, -1, -9], p=[0.7, 0.13, 0.14, 0.03]))
        pools = [ODD if random.random() < 0.03 else USUAL for _ in range(count)]
        lines.append(separator.join(pool[random.integers(len(pool))] for pool in pools))
    return "\n".join(lines) + "\n" * random.choice([0, 1, 1, 1, 2])


@pytest.mark.parametrize("separator", [",", ";", "|", "\t"])
def test_both_readers_give_the_same_cells_and_lines(separator):
    random, compared = np.random.default_rng(ord(separator)), 0
    for _ in range(3000):
        text = text_of(random, separator)
        if (quick := _full_rows(text, separator, "file")) is not None:
            cells, lines = _any_rows(text, separator, 0, "file")
            assert (quick[0].rows(), quick[1].tolist()) == (cells.rows(), lines.tolist()), text
            compared += 1
    assert compared > 300


def test_a_long_line_does_not_hide_a_short_one():
    for text in ("a,b,c\n1,2,3,\n4,5\n", "a,b,c\n4,5\n1,2,3,", "a,b,c\n1,2,3,4\n4,5\n"):
        assert _full_rows(text, ",", "file") is None


def test_too_many_columns_are_refused_before_reading():
    with pytest.raises(InputError, match="100,000 columns"):
        _full_rows(",".join("a" * 100_000) + "\n", ",", "file")
