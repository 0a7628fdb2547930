"""The quick ways of reading must give what the careful one gives."""

import random
from dataclasses import asdict, replace

import numpy as np
import polars as pl
import pytest

from fedmerit.core.errors import InputError
from fedmerit.data.reading import cells, delimited, interpreting, stored
from fedmerit.data.reading.table import read_table
from fedmerit.data.settings import Dialect

KINDS = (
    "0|1",
    "1|22|950|-3|-99|12345678901234567890",
    "1.234|12.500|-999.000|950",
    "0.5|1.50|1.5|-0|-0.0|1234.567|0.123|1.234",
    "1e5|1.234e-05|2.5E+10|1e999|0.30000000000000004",
    'a|B|b|Self-emp|a long word|a long ward|"a"|"x,y"|"say ""hi"""|"two\nlines"|é',
    "yes|no|Y|n.",
    "2020-01-02|03/04/2020|13/04/2020",
)
ODD = [
    "",
    "NA",
    "None",
    "-",
    ".",
    "nan",
    "inf",
    "042",
    "+1",
    ".5",
    "5.",
    "1 ",
    " 1",
    '"2,5"',
    '"1,234"',
    "1 000",
    "$5",
    "$ -",
    "5%",
    "(3)",
    "V45",
    "1\x002",
    "Total",
    "٣",
    '""',
]
DIALECTS = (
    *[Dialect()] * 3,
    Dialect(decimal="comma"),
    Dialect(missing=("-99", "2020-01-02"), not_missing=("NA",)),
    Dialect(by_cell=True),
)


def messy(rng):
    names = rng.sample(["age", "y", "zip code", "b", "c"], rng.randint(1, 4))
    pools = [
        rng.choice(KINDS).split("|") + rng.sample(ODD, rng.choice((0, 0, 1, 2))) for _ in names
    ]
    rows = [names] + [list(map(rng.choice, pools)) for _ in range(rng.choice((2, 14)))]
    for extra in ([], ["A title"], names, ["Total", *["99999"] * (len(names) - 1)], [""] * 6):
        if rng.random() < 0.1:
            rows.insert(rng.choice((0, 2, len(rows))), extra)
    end = rng.choice(["\n", "\n", "\r\n"])
    return (end.join(map(rng.choice(",,;\t").join, rows)) + end).encode()


def outcome(path, dialect, every_row=False):
    try:
        table = read_table(path, dialect, every_row=every_row)
    except InputError as error:
        return str(error)
    columns = [asdict(replace(own, cells=own.cells.to_list())) for own in table.columns.values()]
    written = [own.to_list() for own in (table.written or {}).values()]
    return columns, written, table.lines, table.reading, table.doubts


def test_messy_files_read_alike_on_every_path(tmp_path, monkeypatch):
    path = tmp_path / "file.csv"
    for seed in range(60):
        rng = random.Random(seed)
        path.write_bytes(messy(rng))
        given = path, rng.choice(DIALECTS), rng.random() < 0.2
        with monkeypatch.context() as careful:
            careful.setattr(cells, "FEW_CELLS", -1)
            careful.setattr(interpreting, "PLAIN_NUMBER", "^never$")
            expected = outcome(*given)
        np.testing.assert_equal(outcome(*given), expected, str(seed))
        with monkeypatch.context() as large:
            large.setattr(delimited, "_SCANNED_BYTES", range(2**31))
            large.setattr(delimited, "_PIECE", 7)
            large.setattr(cells, "FEW_CELLS", 1)
            np.testing.assert_equal(outcome(*given), expected, str(seed))


def test_stored_numbers_that_are_written_out_once_read_alike(monkeypatch):
    floats = [0.0, -0.0, None, np.nan, np.inf, 99.9, 1e-7, 123456792.0]
    frame = pl.DataFrame(
        {
            "wide": floats,
            "narrow": pl.Series(floats, dtype=pl.Float32),
            "id": [2**60 + own for own in range(8)],
            "gaps": [None, *(2**60 + own for own in range(7))],
            "words": [None, "", "b", "a\rz", "a", "B", "long enough", "a"],
        }
    ).sample(30, with_replacement=True, seed=0)

    def read():
        return outcome(frame, Dialect(), True), read_table(frame, Dialect()).sha256

    expected = read()
    monkeypatch.setattr(stored, "_MANY_ROWS", 1)
    monkeypatch.setattr(cells, "FEW_CELLS", 1)
    np.testing.assert_equal(read(), expected)


@pytest.mark.parametrize("scanned", [range(0), range(2**31)])
def test_numbers_that_hardly_repeat_keep_their_text_and_their_doubt(tmp_path, monkeypatch, scanned):
    values = np.random.default_rng(0).permutation(25_000)[:, None] * [1 / 7, 1] + [0, 1000]
    values[-9:] = values[:9]
    grouped = [f"{whole // 1000:.0f},{whole % 1000:03.0f}" for whole in values[:, 1]]
    frame = pl.DataFrame({"x": values[:, 0], "grouped": grouped}).cast(pl.String)
    frame.write_csv(path := tmp_path / "file.csv")
    monkeypatch.setattr(delimited, "_SCANNED_BYTES", scanned)
    table = read_table(path, Dialect(decimal="point"))
    for name, expected in zip(frame.columns, values.T, strict=True):
        column = table.columns[name]
        assert len(column.cells) == frame[name].n_unique()
        assert column.cells.gather(column.codes).to_list() == frame[name].to_list()
        assert np.array_equal(table.values(column), expected)
    frame.drop("x").write_csv(path)
    table = read_table(path, Dialect())
    with pytest.raises(InputError, match=f"'{min(grouped)}' is ambiguous"):
        table.values(table.columns["grouped"])
