"""Where a site keeps its table between the first requests."""

import pickle
import tempfile
import weakref

from fedmerit.data.table import Table


class TableStore:
    """As text, a table takes many times the memory of its encoded rows. So when many large sites share
    one machine, each puts its table in a nameless temporary file that only this process can open.
    """

    def __init__(self, table: Table, on_disk: bool) -> None:
        self._table = None if on_disk else table
        if on_disk:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            pickle.dump(table, self._file, pickle.HIGHEST_PROTOCOL)

    @property
    def table(self) -> Table:
        if self._table is not None:
            return self._table
        self._file.seek(0)
        return pickle.load(self._file)
