"""Files that store types: Parquet, workbooks, Stata, SPSS and SAS."""

import re

from fedmerit.data.reading.layout import Grid
from fedmerit.data.reading.parquet import read_parquet
from fedmerit.data.reading.statistical import read_statistical
from fedmerit.data.reading.workbook import read_workbook
from fedmerit.data.settings import Dialect

_PACKAGES = {
    "dta": rb"<stata_dta>|[f-s][\x01\x02]\x01",
    "sav": rb"\$FL[23]",
    "xport": rb"HEADER RECORD\*{7}LIB",
    "sas7bdat": rb"\0{12}\xc2\xea\x81\x60",
}


def read_typed(content: bytes, dialect: Dialect, where: str) -> Grid | None:
    """None if the content is in none of these formats."""
    if content.startswith(b"PAR1\x15") or (content[:4] == content[-4:] == b"PAR1"):
        return read_parquet(content, dialect, where)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return read_workbook(content, dialect, where)
    package = next((name for name, start in _PACKAGES.items() if re.match(start, content)), None)
    return read_statistical(content, package, dialect, where) if package else None
