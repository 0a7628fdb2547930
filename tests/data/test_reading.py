"""One table, saved in many ways, must read back as the same values."""

import csv
import gzip
import io
import zipfile
from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from fedmerit import InputError
from fedmerit.core import limits
from fedmerit.data.agreeing.summarising import label_keys
from fedmerit.data.reading.table import read_table
from fedmerit.data.settings import Dialect

NAMES = ["Age", "Net income", "Home town", "Seen on", "Outcome"]
TOWNS = ["Zürich", "São Paulo", "Saint Denis, Nord", 'The "Hill"']


def truth(random, rows=40):
    def with_missing(cells):
        return [
            None if index > 1 and random.random() < 0.1 else cell
            for index, cell in enumerate(cells)
        ]

    days = [
        date(2020, 1, 25) + timedelta(int(day)) for day in [0, *random.integers(0, 900, rows - 1)]
    ]
    return [
        with_missing(random.integers(1, 99, rows).tolist()),
        with_missing(random.normal(0, 30_000, rows).round(2).tolist()),
        with_missing(random.choice(TOWNS, rows).tolist()),
        with_missing(days),
        (random.random(rows) < 0.5).tolist(),
    ]


def saved(columns, random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    decimal, empty = pick(".", ","), pick("", "?", "NA", "n/a", "NULL", "#N/A", "NaN")
    thousands = pick("", "\u00a0", "'", "," if decimal == "." else ".")
    case, pad = pick(str, str.upper, str.lower), pick("{}", " {} ")
    whole, words = (
        pick("{}", "{}" + decimal + "0"),
        pick("01", ("No", "Yes"), ("FALSE", "TRUE"), ("n.", "y.")),
    )
    day = pick(
        "%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%Y-%m-%dT00:00:00"
    )
    writers = [
        whole.format,
        lambda value: f"{value:,.2f}".translate({ord(","): thousands, ord("."): decimal}),
        lambda value: pad.format(case(value)),
        lambda value: value.strftime(day),
        lambda value: words[value],
    ]
    space, order = pick(" ", "_", "  ", "-"), random.permutation(5)
    rows = [[pad.format(case(NAMES[i].replace(" ", space))) for i in order]]
    for row in zip(*columns, strict=True):
        rows.append([empty if row[i] is None else writers[i](row[i]) for i in order])
        rows += [pick([], [""] * 5)] * (random.random() < 0.05)
    titles = pick([], [["Ward export"], []], [["Made", "2024-01-01"], ["By", "records"], [""] * 5])
    text = io.StringIO()
    separator = pick(",", ";", "\t", "|", " ")
    quoting = csv.QUOTE_ALL if separator == " " else pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    ending = pick("\n", "\r\n", "\r")
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(
        titles + rows
    )
    content = text.getvalue().encode(pick("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"))
    return gzip.compress(content) if random.random() < 0.2 else content


def assert_reads_as(table, columns):
    age, income, town, seen, outcome = (
        table.columns[key] for key in ("age", "netincome", "hometown", "seenon", "outcome")
    )
    np.testing.assert_array_equal(table.values(age), np.array(columns[0], float))
    np.testing.assert_array_equal(table.values(income), np.array(columns[1], float))
    towns = [None if town.missing[code] else town.keys[code] for code in town.codes]
    assert towns == [name and name.lower() for name in columns[2]]
    days = [day and (day - date(1970, 1, 1)).days for day in columns[3]]
    np.testing.assert_array_equal(table.values(seen, as_dates=True), np.array(days, float))
    keys = label_keys(table, outcome, numeric=True)
    assert [keys[code] == "1" for code in outcome.codes] == columns[4]


@pytest.mark.parametrize("seed", range(200))
def test_random_dialects_read_back_equal(seed, tmp_path):
    random = np.random.default_rng(seed)
    columns = truth(random)
    (tmp_path / "site.csv").write_bytes(saved(columns, random))
    assert_reads_as(read_table(tmp_path / "site.csv", Dialect()), columns)


def test_typed_sources_read_back_equal(tmp_path):
    columns = truth(np.random.default_rng(0))
    columns[1][:2] = [1.234567890123e-7, 1.234]
    frame = pl.DataFrame(dict(zip(NAMES, columns, strict=True)))
    frame.write_parquet(tmp_path / "site.parquet")
    with xlsxwriter.Workbook(tmp_path / "site.xlsx") as book:
        book.add_worksheet("Notes").write(0, 0, "Read me")
        frame.write_excel(book, "Data", position="B3")
        book.get_worksheet_by_name("Data").write(0, 0, "Ward export")
    as_pandas = pd.DataFrame(frame.to_dict(as_series=False))
    typed = as_pandas.astype({"Home town": "category", "Age": "Int64", "Seen on": "datetime64[ns]"})
    for source in (frame, frame.lazy(), as_pandas, typed, *tmp_path.iterdir()):
        assert_reads_as(read_table(source, Dialect()), columns)


@pytest.fixture
def read(tmp_path):
    def read(content, **dialect):
        (tmp_path / "f.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "f.csv", Dialect(**dialect), "north", ["y"])

    return read


def numbers(table, as_dates=False):
    return table.values(table.columns["x"], as_dates).tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,y\n1.234,a\n2.500,b\n", [1.234, 2.5]),
        ("x;z\n1.234;0,5\n2.500;1,5\n", [1234, 2500]),
        ('x,z\n"1,234",0.5\n999,1.5\n', [1234, 999]),
        ("x;y\n0,123;a\n1,234;b\n", [0.123, 1.234]),
        ("x,y\n(5),a\n\u22126,b\n7-,c\n1E2,d\n", [-5, -6, -7, 100]),
        ("x,y\n5 kg,a\n6.5 kg,b\n", [5, 6.5]),
        ('x,y\n"$1,200.50",a\n-$3,b\n', [1200.5, -3]),
        ("  x    y\n  1.5  a\n 22.5  b\n", [1.5, 22.5]),
        ("sep=:\nx:y\n1:a\n2:b\n", [1, 2]),
        ("x,y\n1,a\nx,y\n2,b\n3,Total\n(3 rows)\n", [1, 2, 3]),
        ("z,x,y\nu,1,a\nv,2,b\nTotal,3,\n", [1, 2]),
        ("z,x,y\nu,1,a\nv,2,b\nTotal (2 loans),3,\nExported by the ledger,,\n", [1, 2]),
        ("z,x,y\n" + "u,2,1\n" * 6 + ",12,6\n", [2] * 6),
        ("x,y\n--,--\n1,a\n2,b\n\n2 rows selected.\n", [1, 2]),
        ('"x" "y"\n"1" 7 "a"\n"2" 8 "b"\n', [7, 8]),
        ("x,y\n$ (5.00),a\n$ 2.50,b\n", [-5, 2.5]),
        ("x,y\nEUR 5,a\nEUR 0.5,b\n", [5, 0.5]),
        ("x,q1_1,q11\n1,2,3\n", [1]),
        (",x,y\n0,7,a\n1,8,b\n", [7, 8]),
        ('x,y\n1,"say ""a"" , twice"\n2,"b" \n', [1, 2]),
    ],
)
def test_numbers_that_the_file_settles(read, text, expected):
    assert numbers(read(text)) == expected


def test_ambiguity_is_refused_until_an_option_settles_it(read):
    with pytest.raises(
        InputError, match=r"'north'.*'f.csv', line 3, column 'x': '1,234' is ambig.*--decimal"
    ):
        numbers(read("x;y\n5;a\n1,234;b\n"))
    assert numbers(read("x;y\n5;a\n1,234;b\n", decimal="comma")) == [5, 1.234]
    assert numbers(read("x;y\n5;a\n1,234;b\n", decimal="point")) == [5, 1234]
    with pytest.raises(InputError, match=r"line 2.*'01/02/1970' is ambiguous.*--dates"):
        numbers(read("x,y\n01/02/1970,a\n"), as_dates=True)
    assert numbers(read("x,y\n01/02/1970,a\n", dates="month-first"), as_dates=True) == [1]
    with pytest.raises(InputError, match="two-digit year"):
        numbers(read("x,y\n25/02/31,a\n"), as_dates=True)


@pytest.mark.parametrize(
    ("word", "encoding"), [("Больница скорой помощи", "cp1251"), ("東京の病院です", "cp932")]
)
def test_other_scripts_are_guessed_and_reported(read, word, encoding):
    table = read(f"x,y\n1,{word}\n2,{word}\n".encode(encoding))
    assert table.columns["y"].cells.to_list() == [word]
    assert "guessed" in table.doubts[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n , \n", "is empty"),
        ("x,y\n", "header but no rows"),
        ("x,z,y\n1,2,a\n1,2,a\n3,4\n", "line 4: it has 2 cells"),
        ("x,y\n1,a\n1,a\n2,5,b\n", "line 4: it has 3 cells"),
        ('x,y\n1,a\n2,"b\n3,c\n', "line 3: a quotation mark"),
        ("1,1,y\n1,2,a\n", "same name"),
        (gzip.compress(b"x,y\n1,a\n" * 99, mtime=0)[:-9], "gzip file is damaged"),
        (gzip.compress(bytes(2**27), mtime=0), "unpacks to more than"),
        (b"PK\x03\x04 not a workbook", "not a readable workbook"),
        (b"PAR1\x15 cut short", "Parquet file is damaged"),
        (bytes(range(256)) * 9, "not a table"),
        ("x,y\n1," + "a" * (limits.CELL_CHARACTERS + 1), "longer than the limit"),
        ("x,y\n1," + "a" * 10**6, "longer than the limit"),
        ("x," * limits.COLUMNS + "y\n", "limit is 5,000"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_broken_files_are_refused_by_name(read, content, message):
    with pytest.raises(InputError, match=f"Site 'north', file 'f.csv'.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x\ty\n950\ta\n1.234\tb\n", "'1.234' is ambiguous"),
        ("x;icd\n950;250.01\n1.234;38.9\n", "'1.234' is ambiguous"),
        ("x,y\n12.5 k,a\n4 k,a\n2400,b\n", "'12.5 k' is not a number"),
    ],
)
def test_a_scale_in_doubt_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        numbers(read(text))


def test_a_missing_code_matches_by_value(read):
    assert np.isnan(
        numbers(read("x,y\n-999.000,a\n-9.99e2,a\n0.5,b\n", missing=["-999"]))
    ).tolist() == [True, True, False]


@pytest.mark.parametrize(
    "cell", ["1970-01-02 13:00:00+01", "02JAN1970:12:00:00", "1/2/1970 12:00 PM"]
)
def test_database_timestamps(read, cell):
    assert numbers(read(f"x,y\n{cell},a\n", dates="month-first"), as_dates=True) == [1.5]


def test_stored_numbers_ignore_the_decimal_option(tmp_path):
    pl.DataFrame({"x": [1.005, 950], "z": ["1.005", "2"]}).write_excel(tmp_path / "f.xlsx")
    sheet = read_table(tmp_path / "f.xlsx", Dialect(decimal="comma"))
    assert (numbers(sheet), sheet.values(sheet.columns["z"]).tolist()) == ([1.005, 950], [1005, 2])
    nullable = pd.DataFrame({"x": [1.005]}, dtype="Float64")
    assert numbers(read_table(nullable, Dialect(decimal="comma"))) == [1.005]


def test_a_workbook_with_two_tables_needs_a_sheet(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "f.xlsx") as book:
        for year in (2023, 2024):
            pl.DataFrame({"x": [year], "y": ["a"]}).write_excel(book, str(year))
    with pytest.raises(InputError, match="--sheet"):
        read_table(tmp_path / "f.xlsx", Dialect())
    assert numbers(read_table(tmp_path / "f.xlsx", Dialect(sheet="2024"))) == [2024]


@pytest.mark.filterwarnings("error")
def test_an_opendocument_sheet_is_read(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>"
        for row in (("dose", "ward"), ("1.5", "east"), ("2.5", "west"))
    )
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest></manifest:manifest>")
        sheet = f'<table:table table:name="s">{rows}</table:table>'
        archive.writestr("content.xml", f"<office:spreadsheet>{sheet}</office:spreadsheet>")
    table = read_table(path, Dialect())
    assert (len(table), list(table.columns)) == (2, ["dose", "ward"])
