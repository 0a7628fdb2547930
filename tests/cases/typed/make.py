"""Writes the files beside it. It needs pyarrow, openpyxl, xlwt and odfpy, which the tests do not."""

from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xlwt
from odf.opendocument import OpenDocumentSpreadsheet
from odf.table import Table, TableCell, TableRow

HERE = Path(__file__).parent

frame = pd.DataFrame(
    {
        "grade": pd.Categorical(["high", "low", None], ["low", "mid", "high"], ordered=True),
        "ward": pd.Categorical([30, 4, 30]),
        "month": pd.PeriodIndex(["2020-01", "1969-12", None], freq="M"),
        "quarter": pd.PeriodIndex(["2020Q1", "2020Q4", None], freq="Q-MAR"),
        "week": pd.PeriodIndex(["2020-01-01", "2020-01-02", None], freq="W-WED"),
        "band": pd.arrays.IntervalArray.from_breaks([0, 18, 65, 120]),
        "seen": pd.to_datetime(["2020-01-01 05:30+05:30"] * 3),
    }
)
frame.to_parquet(HERE / "pandas.parquet", row_group_size=2)

columns = {
    "size": pa.DictionaryArray.from_arrays([2, 0], ["S", "M", "L"]),
    "sbp": pa.array([120.0, 135.5]),
    "id": pa.array([bytes(range(16)), b"\xff" * 16], pa.uuid()),
    "wide": pa.array([Decimal(1), Decimal(2)], pa.decimal256(50, 2)),
}
notes = {"sbp": {"description": "Systolic  pressure"}}
schema = pa.schema(pa.field(n, own.type, metadata=notes.get(n)) for n, own in columns.items())
pq.write_table(pa.table(columns, schema), HERE / "arrow.parquet", compression="zstd")

book = openpyxl.Workbook()
for row in (["kg", "g", "stay"], [1, 1000, timedelta(hours=30)], [2, "=A3*1000", None]):
    book.active.append(row)
book.save(HERE / "openpyxl.xlsx")

old = xlwt.Workbook()
sheet = old.add_sheet("Data")
for place, (name, shown, cells) in enumerate(
    [("stay", "h:mm", [0.25, 1.25]), ("born", "yyyy-mm-dd", [date(1900, 1, 1), date(1980, 1, 1)])]
):
    for row, cell in enumerate([name, *cells]):
        sheet.write(row, place, cell, xlwt.easyxf(num_format_str=shown))
old.save(HERE / "times.xls")

document, table = OpenDocumentSpreadsheet(), Table(name="Data")
for cell in (
    TableCell(valuetype="string", stringvalue="stay"),
    TableCell(valuetype="time", timevalue="PT06H00M00S"),
    TableCell(valuetype="time", timevalue="PT30H00M00S"),
):
    table.addElement(line := TableRow())
    line.addElement(cell)
document.spreadsheet.addElement(table)
document.save(str(HERE / "times.ods"))
