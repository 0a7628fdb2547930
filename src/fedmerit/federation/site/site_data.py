"""All that one site holds, from its table to its prepared rows."""

import pickle
import tempfile
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.files import write_atomically
from fedmerit.core.frozen import Frozen
from fedmerit.core.registry import load
from fedmerit.data.copies.kin import Copies, find_copies
from fedmerit.data.encoding import Rows
from fedmerit.data.reading.table import Table
from fedmerit.data.schema import Schema
from fedmerit.data.settings import Dialect
from fedmerit.federation.crypto import Channel, OpenChannel
from fedmerit.federation.disclosure import Rule
from fedmerit.federation.messages import Among, Preparation
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.masking import Masking, RingMasks

Build = Callable[[ModelSpec, Schema], Model]
# From the dialect and the label. No query can name another table.
Reader = Callable[[Dialect, str | None], Table]
Held = TypeVar("Held")
_MATCHED_ROWS = "fedmerit.vertical.party.alignment:matched_rows"
_SECRETS, COPIES = "secure-sum.json", "copies.csv"


@dataclass
class SiteData:
    """
    Attributes:
        workers: Runs its training and scoring.
        build: Builds a model, from code that the site already has.
        secret: From which its masks derive. It must outlast a restart.
        post: Seals and opens what it exchanges with peers.
        folder: A real site's kit.
        filters: Where it remembers the filters that it has answered, if it does.
        tables_on_disk: Keep the table in a nameless temporary file that only this process can open.
            As text it takes many times the memory of its encoded rows.
        guarded: False for a file that whoever runs the study holds and reads anyway.
        rule: The study's smallest count, or the site's own if that is larger.
        summed: Answers a query whose reply goes into a secure sum.
    """

    name: str
    read: Reader
    workers: Executor
    build: Build
    secret: bytes
    post: Channel = field(default_factory=OpenChannel)
    folder: Path | None = None
    filters: Path | None = None
    tables_on_disk: bool = False
    guarded: bool = True
    rule: Rule = field(default_factory=Rule, init=False)
    summed: Callable[[Any], Frozen] = field(init=False)
    label: str | None = field(default=None, init=False)
    is_private: bool = field(default=False, init=False)
    # By the key of its new name, the file's own name for each column that was renamed.
    sources: dict[str, str] = field(default_factory=dict, init=False)
    # In a private study: its rows that are unused, of an unknown class, and with an unread cell.
    other_rows: np.ndarray = field(default_factory=lambda: np.zeros(3), init=False)
    prepared: Learner | None = field(default=None, init=False)
    copies: Copies = field(default_factory=Copies, init=False)
    _compared: tuple[str, ...] | None = field(default=None, init=False)
    _store: Table | IO[bytes] | None = field(default=None, init=False)
    # Where each column lies in a table that is kept on disk.
    _starts: dict[str, int] = field(default_factory=dict, init=False)
    # What it is in a study without a server of the usual kind, such as a party or a peer.
    _role: Any = field(default=None, init=False)
    _kept: dict[object, Any] = field(default_factory=dict, init=False)

    def hold(self, table: Table, label: str | None) -> None:
        self._store, self.label, self._kept = table, label, {}
        self.copies, self._compared = Copies(), None
        if self.tables_on_disk:
            self._store = file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            pickle.dump(replace(table, columns={}), file, pickle.HIGHEST_PROTOCOL)
            self._starts = {}
            for key, column in table.columns.items():
                self._starts[key] = file.tell()
                pickle.dump(column, file, pickle.HIGHEST_PROTOCOL)

    def table(self, among: Among | None = None, needed: Collection[str] | None = None) -> Table:
        """It may lack the columns whose keys are not `needed`."""
        if not isinstance(table := self._in_turn(self._store), Table):
            table = self._loaded(table, None if among else needed)
        if among is None:
            return table
        matched = partial(load(_MATCHED_ROWS), self.name, self.post, table, among)
        return self.kept(among.envelope.tobytes(), matched)

    def _loaded(self, file: IO[bytes], needed: Collection[str] | None) -> Table:
        def at(start: int) -> Any:
            file.seek(start)
            return pickle.load(file)

        keys = (key for key in self._starts if needed is None or key in needed)
        return replace(at(0), columns={key: at(self._starts[key]) for key in keys})

    def find_copies(self, table: Table, schema: Schema) -> Copies:
        """Once for each set of columns. A real site's officer finds them listed in its kit."""
        if (columns := tuple(feature.key for feature in schema.features)) != self._compared:
            self.copies, self._compared = find_copies(table, schema), columns
            if self.folder and self.copies.lines:
                write_atomically(self.folder / COPIES, self.copies.as_csv())
            elif self.folder:
                (self.folder / COPIES).unlink(missing_ok=True)
        return self.copies

    def kept(self, key: object, make: Callable[[], Held]) -> Held:
        """What several queries of one stage need, until `begin_training`."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def prepare(self, rows: Rows, request: Preparation, model: Model) -> Learner:
        """The table stays, as the schema may yet be narrowed."""
        given = self.workers, self.rule, self.guarded, self.is_private
        self.prepared = self.make(Learner, self.name, rows, request, model, *given)
        self._kept, self._role = {}, None
        return self.prepared

    def make(self, kind: type[Held], *given: Any) -> Held:
        """All that computes on its rows is made here, so that a simulation can plant faults in it."""
        return kind(*given)

    def take_role(self, role: Held) -> Held:
        self._role = role
        return role

    def role(self, kind: type[Held]) -> Held:
        return self._in_turn(self._role if isinstance(self._role, kind) else None)

    def forget(self) -> None:
        """After a refusal, nothing that was prepared may serve a later query."""
        self._store = self.prepared = self._role = None

    def drop_table(self) -> None:
        self._store = None

    def begin_training(self) -> None:
        """The valuation is over, and its copy of the rows would double the site's memory."""
        self._store, self._kept = None, {}

    @property
    def learner(self) -> Learner:
        return self._in_turn(self.prepared)

    @property
    def is_tiny(self) -> bool:
        return self.prepared is None or self.prepared.is_tiny

    @property
    def ring_masks(self) -> RingMasks:
        return RingMasks(self.name, self.post, self.secret)

    @cached_property
    def masking(self) -> Masking:
        return Masking(self.name, self.post, self.folder / _SECRETS if self.folder else None)

    def _in_turn(self, held: Held | None) -> Held:
        if held is None:
            raise self.out_of_turn()
        return held

    def out_of_turn(self) -> RunError:
        return RunError(f"Site {quoted(self.name)} got a request out of turn.")
