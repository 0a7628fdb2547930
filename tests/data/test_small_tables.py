"""The short cuts for small tables, against the general way."""

from dataclasses import asdict, replace
from fractions import Fraction

import numpy as np
import polars as pl
import pytest

from fedmerit.data.agreeing import oddities
from fedmerit.data.copies.distance_loop import keys_by_loop
from fedmerit.data.copies.distances import FAR, STEPS_A_NAT, keys_by_arrays
from fedmerit.data.reading.table import read_table
from fedmerit.data.scoring.rank_loops import pairs_won
from fedmerit.data.scoring.ranking import _pairs_won
from fedmerit.data.settings import Dialect
from fedmerit.federation.disclosure import Rule, Tails
from fedmerit.federation.queries.numbers import _first_two
from fedmerit.federation.small_tails import tails_of_each


def columns(rows):
    random = np.random.default_rng(rows)
    normal, odd = random.normal(50, 9, rows), random.choice([999, -9, 1e6, np.nan], rows)
    stray = [np.where(random.random(rows) < share, odd, normal.round()) for share in (0.03, 0.1)]
    skewed, few = random.lognormal(0, 3, rows), random.choice([1.0, 2, 3, 4, 9], rows)
    return [normal, *stray, skewed, -skewed, few, np.full(rows, 0.1), np.full(rows, np.nan)]


@pytest.mark.parametrize("least", [1, 5, 11])
def test_tails_of_all_columns_together_keep_every_bit(least):
    for rows in (1, 14, 15, 40, 300):
        found = tails_of_each(columns(rows), Rule(least))
        for values, (tails, whole) in zip(columns(rows), found, strict=True):
            expected = Tails.of(values, None, Rule(least))
            np.testing.assert_equal(asdict(tails), asdict(expected))
            assert whole == expected.within(0, np.inf)


def test_the_quick_proof_hides_no_outlier(monkeypatch):
    cases = [own for rows in range(10, 60) for own in columns(rows)]
    found = [list(oddities.outliers(own)) for own in cases]
    monkeypatch.setattr(oddities, "_are_close", lambda *_: False)
    assert found == [list(oddities.outliers(own)) for own in cases]
    assert sum(map(bool, found)) > 50


def test_a_table_splits_as_if_each_part_were_taken():
    frame = pl.DataFrame(dict(zip("abcdefgh", columns(1500), strict=True)))
    table, sizes = read_table(frame, Dialect()), np.array([40, 0, 1, 1000, 459])
    rows = np.random.default_rng(0).permutation(1500)
    for part, own in zip(table.split(rows, sizes), np.split(rows, sizes.cumsum()), strict=False):
        found, expected = (
            [asdict(replace(column, cells=list(column.cells))) for column in one.columns.values()]
            for one in (part, table.take(own))
        )
        np.testing.assert_equal([found, part.lines], [expected, table.lines[own]])


@pytest.mark.parametrize("mean", [0.0, -0.1, 1e100, 3e-70, 1e-200])
def test_sums_in_whole_numbers_equal_those_in_fractions(mean):
    exact = 7 * Fraction(mean), Fraction(0.3) + 7 * Fraction(mean) ** 2
    assert _first_two(7, mean, 0.3) == tuple(round(own * 2**256) for own in exact)


def test_what_a_check_finds_without_the_compiler_keeps_every_bit():
    random = np.random.default_rng(0)
    values, jumps = random.exponential(size=(2, 20, 700)).round(1).astype(np.float32)
    given = values, jumps, random.exponential(4, 20).astype(np.float32), 100, 650, 500
    assert np.array_equal(keys_by_arrays(*given), keys_by_loop(*given, FAR, STEPS_A_NAT))
    sides = np.sort(values.astype(float)), np.sort(jumps[:, :99].astype(float))
    assert np.array_equal(_pairs_won(*sides), pairs_won(*sides))
