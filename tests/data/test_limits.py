"""Small files that stand for huge tables are read or refused within 2 GB."""

import subprocess
import sys
import zipfile

import polars as pl
import pytest
import xlsxwriter
from helpers import sites

import fedmerit
from fedmerit import InputError

READ = """
import resource, sys
from fedmerit import InputError
from fedmerit.data.settings import Dialect
from fedmerit.data.reading.table import read_table
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for path in sys.argv[1:]:
    try:
        print(len(read_table(path, Dialect())), "rows")
    except InputError as error:
        print(error)
"""


def with_stray_cell(path, place):
    with xlsxwriter.Workbook(path) as book:
        sites((120,))["a"].write_excel(book, "Data").get_worksheet_by_name("Data").write(place, "x")
    return path


def with_cells(path, rows, columns):
    with zipfile.ZipFile(with_stray_cell(path.with_name("model.xlsx"), "F1")) as model:
        parts = {name: model.read(name) for name in model.namelist() if "sheet1.xml" not in name}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
        with archive.open("xl/worksheets/sheet1.xml", "w") as sheet:
            sheet.write(b"<worksheet><sheetData>")
            sheet.writelines([b"<row>" + b"<c><v>1</v></c>" * columns + b"</row>"] * rows)
            sheet.write(b"</sheetData></worksheet>")
    return path


@pytest.mark.slow
def test_each_is_read_or_refused(tmp_path):
    (tmp_path / "commas.csv").write_text("x,y\n" + "1,2\n" * 50_000 + "," * 4900)
    (tmp_path / "far.csv").write_text("x,y\n" + "1,2\n" * 50_000 + "," * 4900 + "3")
    pl.LazyFrame().select(x=pl.repeat(True, 10**8)).sink_parquet(tmp_path / "long.parquet")
    expected = {
        with_stray_cell(tmp_path / "near.xlsx", "ZZ200000"): "column ZZ and row 200000: delete",
        with_stray_cell(tmp_path / "last.xlsx", "XFD1048576"): "column XFD and row 1048576: delete",
        with_cells(tmp_path / "full.xlsx", 40_000, 1000): "FEDMERIT_MAX_SHEET_CELLS",
        tmp_path / "commas.csv": "50000 rows",
        tmp_path / "far.csv": "line 50002: it has 4901 cells",
        tmp_path / "long.parquet": "100,000,000 rows, and the limit is 20,000,000",
    }
    done = subprocess.run([sys.executable, "-c", READ, *expected], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, words in zip(done.stdout.splitlines(), expected.values(), strict=True):
        assert words in line


@pytest.mark.parametrize(("name", "enough"), [("ROWS", 450), ("CELLS", 2250), ("SITES", 3)])
def test_the_limits_follow_the_environment(name, enough, monkeypatch):
    whole = pl.concat(table.with_columns(site=pl.lit(site)) for site, table in sites().items())
    monkeypatch.setenv(f"FEDMERIT_MAX_{name}", str(enough - 1))
    with pytest.raises(InputError, match=f"raise FEDMERIT_MAX_{name}"):
        fedmerit.check(whole, site_column="site")
    monkeypatch.setenv(f"FEDMERIT_MAX_{name}", str(enough))
    assert len(fedmerit.check(whole, site_column="site")["sites"]) == 3


def test_a_study_nested_without_end_is_refused(tmp_path):
    (tmp_path / "study.toml").write_text("drop = " + "[" * 5000 + "]" * 5000)
    with pytest.raises(InputError, match="too deeply"):
        fedmerit.check(tmp_path / "study.toml")
