"""Files and frames that store types: the right cells, and what they declare of their columns."""

import io
import struct
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlsxwriter

from fedmerit.core.errors import InputError
from fedmerit.data.reading.declared import Declared
from fedmerit.data.reading.frames import read_frame
from fedmerit.data.reading.table import read_table
from fedmerit.data.reading.typed import read_typed
from fedmerit.data.settings import Dialect

CASES = Path(__file__).parents[1] / "cases"
HOUR = 3600
DAYS = (date(2021, 7, 1) - date(1960, 1, 1)).days
SPSS_SECONDS = (date(2021, 7, 1) - date(1582, 10, 14)).days * 24 * HOUR


def grid_of(source, **dialect):
    content = (CASES / source).read_bytes() if isinstance(source, str) else source
    return read_typed(content, Dialect(**dialect), "File")


def cells(grid, name="x"):
    return grid.cells[:, grid.names.index(name) if isinstance(name, str) else name].to_list()


def declared(grid, name="x"):
    return grid.declared.get(grid.names.index(name) if isinstance(name, str) else name, Declared())


def parquet(**columns):
    pl.DataFrame(columns).write_parquet(file := io.BytesIO())
    return file.getvalue()


def workbook(rows, shown=None, first="A1", **options):
    with xlsxwriter.Workbook(file := io.BytesIO(), options) as book:
        sheet, style = book.add_worksheet(), book.add_format({"num_format": shown or "General"})
        top, left = xlsxwriter.utility.xl_cell_to_rowcol(first)
        for row, own in enumerate(rows, top):
            for place, cell in enumerate(own, left):
                formula, value = cell if isinstance(cell, tuple) else (cell, None)
                sheet.write(row, place, formula, style, *([] if value is None else [value]))
    return file.getvalue()


@pytest.fixture
def saved(tmp_path):
    """The bytes of a file with one column, x."""

    def saved(package, values, shown=None, labels=None, measure=None, **more):
        given = {"format": shown, "value_labels": labels, "measure": measure}
        more |= {f"variable_{name}": {"x": own} for name, own in given.items() if own}
        values = values if isinstance(values[0], str) else np.array(values, float)
        getattr(pyreadstat, f"write_{package}")(pd.DataFrame({"x": values}), tmp_path / "f", **more)
        return (tmp_path / "f").read_bytes()

    return saved


@pytest.mark.parametrize(
    ("package", "shown"),
    [("sav", own) for own in ("TIME8", "DTIME12", "MTIME8")]
    + [("xport", own) for own in ("TIME8.", "HHMM5.", "MMSS8.", "TOD8.", "E8601TM8.")],
)
def test_durations_are_seconds_and_do_not_wrap(package, shown, saved):
    grid = grid_of(saved(package, [30 * HOUR, 54 * HOUR, -1.5, None], shown))
    assert cells(grid) == ["108000", "194400", "-1.5", ""]


@pytest.mark.parametrize(
    ("package", "shown", "stored", "expected"),
    [
        *(("dta", own, DAYS, "2021-07-01") for own in ("%tdDD/NN/CCYY", "%-td", "%dM_d,_CY")),
        ("dta", "%tcDDmonCCYY_HH:MM", (DAYS * 24 + 6) * HOUR * 1000, "2021-07-01 06:00:00.000"),
        ("dta", "%tC", (DAYS * 24 * HOUR + 27) * 1000, "2021-07-01 00:00:00.000"),
        ("dta", "%tcHH:MM", 30 * HOUR * 1000, "108000"),
        ("dta", "%tcHH:MM", (DAYS * 24 + 6) * HOUR * 1000, "2021-07-01 06:00:00.000"),
        ("dta", "%tw", 61 * 52 + 51, "2021-12-24"),
        ("dta", "%tmMon_CCYY", -1, "1959-12-01"),
        ("dta", "%tq", 61 * 4 + 2, "2021-07-01"),
        ("dta", "%th", 61 * 2 + 1, "2021-07-01"),
        ("dta", "%ty", 2021, "2021"),
        *(
            ("sav", own, SPSS_SECONDS, "2021-07-01")
            for own in ("MOYR8", "QYR8", "WKYR10", "ADATE10")
        ),
        ("sav", "DATETIME22.1", SPSS_SECONDS + 0.1, "2021-07-01 00:00:00.100"),
        ("sav", "MONTH3", 7, "7"),
        *(
            ("xport", own, DAYS, "2021-07-01")
            for own in ("MONYY7.", "WORDDATE18.", "YYQ6.", "YEAR4.")
        ),
        *(
            ("xport", own, DAYS * 24 * HOUR, "2021-07-01 00:00:00.000")
            for own in ("DTDATE9.", "E8601DN10.", "NLDATM20.", "EURDFDT20.")
        ),
        ("xport", "DATEGRP8.", 3, "3"),
    ],
)
def test_dates_follow_their_format(package, shown, stored, expected, saved):
    assert cells(grid_of(saved(package, [stored, None], shown)))[0] == expected


@pytest.mark.parametrize("shown", ["%td", "%tc", "%tm", "%tw"])
def test_a_date_out_of_range_is_a_problem_of_its_column(shown, saved):
    content = saved("dta", [1e300, 0, None], shown)
    assert "outside the years" in declared(grid_of(content)).problem
    alone = grid_of(content, by_cell=True)
    assert [cell[:10] for cell in cells(alone)] == ["", "1960-01-01", ""] and not alone.declared


def test_business_days_are_not_taken_for_numbers(saved):
    assert "dofb" in declared(grid_of(saved("dta", [3], "%tbsimple"))).problem


def test_a_float_of_stata_is_matched_as_it_was_entered(tmp_path):
    pd.DataFrame({"x": np.float32([99.9, 0.1, 123456792])}).to_stata(tmp_path / "f.dta")
    table = read_table(tmp_path / "f.dta", Dialect(missing=["99.9"]))
    np.testing.assert_array_equal(table.values(table.columns["x"]), [np.nan, 0.1, 123456792])


def test_a_short_number_of_sas_is_read_as_it_was_entered(saved):
    content = saved("xport", [99.9, -0.1, 7], file_format_version=5)
    # As LENGTH 4 would have it: the width in the variable's record, and half of each number.
    head, rows = bytearray(content[:-80]), content[-80:]
    struct.pack_into(">h", head, head.index(b"NAMESTR") + 64, 4)
    short = b"".join(rows[start : start + 4] for start in (0, 8, 16)).ljust(80)
    assert cells(grid_of(bytes(head) + short)) == ["99.9", "-0.1", "7"]


@pytest.mark.parametrize("package", ["xport", "dta", "sav"])
@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "mac_roman", "iso8859_15"])
def test_the_encoding_is_the_users(package, encoding, saved):
    content = saved(package, ["Zxrich", "Bern"]).replace(b"Zxrich", "Zürich".encode(encoding))
    with pytest.raises(InputError, match="Name its --encoding"):
        grid_of(content)
    for by_cell in (False, True):
        assert cells(grid_of(content, encoding=encoding, by_cell=by_cell)) == ["Zürich", "Bern"]
    assert cells(grid_of(content, by_cell=True)) == ["Z\ufffdrich", "Bern"]


@pytest.mark.parametrize("encoding", ["klingon", "utf-16", "base64", "cp720"])
def test_an_encoding_that_cannot_be_used_is_named(encoding, saved):
    with pytest.raises(InputError, match="--encoding"):
        grid_of(saved("xport", ["a"]), encoding=encoding)


def test_nominal_codes_are_levels_with_or_without_a_label():
    grid = grid_of("nominal-codes/north.sav")
    named = ("coast", "hills", "plain", "city", "island")
    codes = dict(zip(named, "12345", strict=True))
    assert grid.declared == {2: Declared("", True, (*named, "6"), codes)}
    assert set(cells(grid, "region")) == {*named, "6"} and set(cells(grid, "smoker")) == {"0", "1"}


ABC = {1: "a", 2: "b", 3: "c"}
ANCHORS = {0: "none", 10: "worst"}


@pytest.mark.parametrize(
    ("measure", "values", "labels", "expected", "levels"),
    [
        ("ordinal", [10, 2, None], None, ["10", "2", ""], ("2", "10")),
        ("nominal", [1.5, 2], {2: "b"}, ["1.5", "2"], None),
        ("nominal", [0, 1], None, ["0", "1"], None),
        ("nominal", [1, 9], {1: "a", 9: "Refused"}, ["a", "Refused"], ("a", "Refused")),
        ("scale", [3, 1], ABC, ["c", "a"], ("a", "b", "c")),
        (None, [1, 2, 4], ABC, ["a", "b", "4"], ("a", "b", "c", "4")),
        (None, [1, 2, 4, 5], ABC, ["1", "2", "4", "5"], None),
        (None, [0, 5, 10], ANCHORS, ["0", "5", "10"], None),
        (None, [1, 2], {1: "Other", 2: "other"}, ["Other (1)", "other (2)"], ...),
        ("nominal", [1, 2], {1: "2"}, ["2", "code 2"], ...),
        (None, [1, 2], {1: "0.5", 2: "20"}, ["0.5", "20"], ...),
        ("nominal", ["f", "x"], {"f": "female"}, ["female", "x"], ...),
        ("nominal", ["12", "13"], None, ["12", "13"], None),
    ],
)
def test_levels_are_told_from_quantities(measure, values, labels, expected, levels, saved):
    grid = grid_of(saved("sav", values, None, labels, measure))
    assert cells(grid) == expected and not grid.doubts
    assert declared(grid).is_category == (levels is not None)
    assert declared(grid).levels == (tuple(expected) if levels is ... else levels or ())


def test_a_nominal_date_is_a_date(saved):
    grid = grid_of(saved("sav", [SPSS_SECONDS], "DATE11", measure="nominal"))
    assert cells(grid) == ["2021-07-01"] and not grid.declared


def test_a_quantity_left_nominal_stays_one_with_a_doubt(saved):
    grid = grid_of(saved("sav", range(18, 60), measure="nominal"))
    assert not grid.declared and "'x'" in grid.doubts[0] and "--categorical" in grid.doubts[0]
    jobs = {code: f"job {code}" for code in range(18, 28)}
    assert declared(grid_of(saved("sav", range(18, 60), None, jobs, "nominal"))).is_category


@pytest.mark.parametrize("package", ["sav", "dta"])
def test_stand_ins_among_a_quantity_are_missing_or_doubted(package, saved):
    content = saved(package, [40, 998, 999], None, {998: "Don't know/not sure", 999: "REFUSED"})
    grid = grid_of(content)
    assert cells(grid) == ["40", "", ""] and "'x'" in grid.doubts[0] and not grid.declared
    assert cells(grid_of(content, by_cell=True)) == ["40", "", ""]
    assert cells(grid_of(content, not_missing=["x=999"])) == ["40", "", "999"]
    grid = grid_of(saved(package, [40, 50, 999], None, {999: "Scale was broken"}))
    assert cells(grid)[2] == "999" and "--missing" in grid.doubts[0]


def test_declared_missing_codes_are_no_levels_and_columns_have_labels(saved):
    more = {"missing_ranges": {"x": [3]}, "column_labels": [" Blood  group"]}
    grid = grid_of(saved("sav", [1, 3], None, ABC, **more))
    assert cells(grid) == ["a", ""]
    assert declared(grid) == Declared("Blood group", True, ("a", "b"), {"a": "1", "b": "2"})
    assert not grid_of(saved("dta", [1], column_labels=["x"])).declared


@pytest.mark.parametrize(
    ("measure", "labels", "first"),
    [("nominal", None, "1"), (None, ABC, "a"), (None, ANCHORS | {1: "slight"}, "1")],
)
def test_under_privacy_no_row_changes_how_another_is_read(measure, labels, first, saved):
    others = ([], [0], [2.5], range(4, 40))
    grids = [
        grid_of(saved("sav", [1, *own], None, labels, measure), by_cell=True) for own in others
    ]
    assert all(cells(own)[0] == first and own.declared == grids[0].declared for own in grids)


def test_parquet_from_pandas():
    grid = grid_of("typed/pandas.parquet")
    assert grid.declared == {
        0: Declared(is_category=True, levels=("low", "mid", "high")),
        1: Declared(is_category=True, levels=("4", "30")),
    }
    assert cells(grid, "grade") == ["high", "low", ""]
    assert cells(grid, "month") == ["2020-01-01", "1969-12-01", ""]
    assert cells(grid, "quarter") == ["2019-04-01", "2020-01-01", ""]
    assert cells(grid, "week") == ["2019-12-26", "2020-01-02", ""]
    assert cells(grid, "band") == ["(0, 18]", "(18, 65]", "(65, 120]"]
    assert datetime.fromisoformat(cells(grid, "seen")[0]).timestamp() == 18262 * 24 * HOUR


def test_parquet_from_arrow():
    grid = grid_of("typed/arrow.parquet")
    assert declared(grid, "size").levels == ("S", "M", "L")
    assert declared(grid, "sbp").label == "Systolic pressure" and cells(grid, "sbp") == [
        "120",
        "135.5",
    ]
    assert cells(grid, "id")[1] == "f" * 32
    assert "cannot be read" in declared(grid, "wide").problem


def test_categories_of_polars():
    own = {"x": pl.Series(["7", "3"], dtype=pl.Enum(["7", "5", "3"])), "y": ["b", "a"]}
    frame = pl.DataFrame(own).cast({"y": pl.Categorical})
    for grid in (read_frame(frame, "Frame", Dialect()), grid_of(parquet(**frame.to_dict()))):
        assert grid.declared == {0: Declared("", True, ("7", "5", "3")), 1: Declared("", True)}


@pytest.mark.parametrize(
    ("kind", "infinity"),
    [(pl.Date, 2**31 - 1), (pl.Date, 1 - 2**31), (pl.Datetime("us", "UTC"), 2**63 - 1)]
    + [(pl.Datetime("ns"), own) for own in (2**63 - 1, 1 - 2**63)],
)
def test_an_infinite_date_is_a_problem_of_its_column(kind, infinity):
    content = parquet(x=pl.Series([infinity, 0]).cast(kind), y=[1.0, 2.0])
    grid, alone = grid_of(content), grid_of(content, by_cell=True)
    assert "infinity" in declared(grid).problem and cells(grid, "y") == ["1", "2"]
    assert [cell[:10] for cell in cells(alone)] == ["", "1970-01-01"] and not alone.declared


def test_bytes_are_text_and_lists_are_a_problem():
    content = parquet(x=[b"12", None], town=[b"Z\xfcrich", b"Bern"], more=[[1], [2]])
    grid = grid_of(content)
    assert cells(grid) == ["12", ""] and "--encoding" in declared(grid, "town").problem
    assert "lists" in declared(grid, "more").problem and cells(grid, "more") == ["", ""]
    assert cells(grid_of(content, encoding="latin-1"), "town") == ["Zürich", "Bern"]
    assert not declared(grid_of(content, by_cell=True), "town").problem


@pytest.mark.parametrize(
    ("values", "expected", "levels"),
    [
        (pd.arrays.SparseArray([1.0, np.nan]), ["1", ""], None),
        (np.float16([99.9, -0.0, np.nan]), ["99.9", "0", ""], None),
        (pd.arrays.SparseArray([0, 5]), ["0", "5"], None),
        (pd.PeriodIndex(["2020-03", None], freq="M"), ["2020-03-01", ""], None),
        (pd.Series([1.0, b"12", timedelta(hours=30)], dtype=object), ["1", "12", "108000"], None),
        (
            pd.cut([70, 5], [0, 9, 65, 99]),
            ["(65, 99]", "(0, 9]"],
            ("(0, 9]", "(9, 65]", "(65, 99]"),
        ),
        (pd.Categorical([3.0, None], [3.0, 1.0]), ["3", ""], ("3", "1")),
        (pd.Categorical([0.5, 2]), ["0.5", "2"], None),
        (pd.Categorical([0, 1]), ["0", "1"], None),
        (pd.Categorical([None, None]), ["", ""], None),
    ],
)
def test_types_of_pandas(values, expected, levels):
    grid = read_frame(pd.DataFrame({"x": values}), "Frame", Dialect())
    assert cells(grid) == expected
    assert declared(grid) == Declared(is_category=bool(levels), levels=levels or ())


def test_under_privacy_the_categories_that_pandas_found_in_the_rows_are_not_levels():
    frame = pd.DataFrame({"x": ["rare", "usual"]}, dtype="category")
    assert declared(read_frame(frame, "Frame", Dialect(by_cell=True))) == Declared(is_category=True)


@pytest.mark.parametrize("shown", ["h:mm", "hh:mm:ss", "mm:ss", r"h\h mm", "[$-F400]h:mm:ss AM/PM"])
@pytest.mark.parametrize("date_1904", [False, True])
def test_a_time_in_a_workbook_is_seconds_however_long(shown, date_1904):
    content = workbook(
        [["x"], [0.25], [1], [2.25], [-0.25], ["soon"]], shown, "B2", date_1904=date_1904
    )
    assert cells(grid_of(content), 0)[2:] == ["21600", "86400", "194400", "-21600", "soon"]


def test_dates_in_a_workbook_stay_dates():
    assert cells(grid_of(workbook([[1.25]], "yyyy-mm-dd h:mm")), 0) == ["1900-01-01 06:00:00"]
    assert cells(grid_of(workbook([[45000.5]], "h:mm")), 0) == ["2023-03-15 12:00:00"]


def test_long_times_in_other_workbooks():
    assert cells(grid_of("typed/times.ods"), 0) == ["stay", "21600", "108000"]
    old = grid_of("typed/times.xls")
    assert list(old.declared) == [0] and ".xlsx" in declared(old, 0).problem


def test_a_formula_without_a_value_is_a_problem_of_its_column():
    grid = grid_of("typed/openpyxl.xlsx")
    assert list(grid.declared) == [1] and "cell B3" in declared(grid, 1).problem
    assert not grid_of("typed/openpyxl.xlsx", by_cell=True).declared


def test_a_stored_zero_is_trusted_only_beside_calculated_values():
    rows = [["a", "b", "c"], [1, "=C6*2", ("=C6-1", 0)], [2, "=C7*2", ("=C7-1", 1)]]
    grid = grid_of(workbook([*rows, ["=SUM(C6:C7)"]], first="C5"))
    assert list(grid.declared) == [1] and "cell D6" in declared(grid, 1).problem
    assert grid.cells[5:].rows() == [("1", "", "0"), ("2", "", "1"), ("", "", "")]
