"""All that one site holds, from its table to its prepared rows."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.crypto.channels import Channel, OpenChannel
from fedmerit.data.dialect import Dialect
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.data.table import Table
from fedmerit.disclosure.rule import Rule
from fedmerit.holdings.learner import Learner
from fedmerit.holdings.party.alignment import matched_rows
from fedmerit.holdings.party.mailbox import Mailbox
from fedmerit.holdings.party.party import Party
from fedmerit.holdings.peer import Peer
from fedmerit.holdings.ring_masks import RingMasks
from fedmerit.holdings.table_store import TableStore
from fedmerit.models.interface import Model, ModelSpec
from fedmerit.protocol import Among
from fedmerit.protocol.setup import Preparation
from fedmerit.protocol.vertical import Joining

if TYPE_CHECKING:
    from fedmerit.holdings.masking import Masking

Build = Callable[[ModelSpec, Schema], Model]
# From the dialect and the label. No query can name another table.
Reader = Callable[[Dialect, str | None], Table]
Held = TypeVar("Held")
SECRETS = "secure-sum.json"


@dataclass
class SiteData:
    """
    Attributes:
        workers: Runs its training and scoring.
        build: Builds a model, from code that the site already has.
        secret: From which its masks derive. It must outlast a restart.
        post: Seals and opens what it exchanges with peers.
        folder: A real site's kit.
        frugal: Keep the table on disk until it is encoded.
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
    frugal: bool = False
    guarded: bool = True
    rule: Rule = field(default_factory=Rule, init=False)
    summed: Callable[[Any], Frozen] = field(init=False)
    label: str | None = field(default=None, init=False)
    is_private: bool = field(default=False, init=False)
    # In a private study: its rows that are unused, of an unknown class, and with an unread cell.
    other_rows: np.ndarray = field(default_factory=lambda: np.zeros(3), init=False)
    prepared: Learner | None = field(default=None, init=False)
    _store: TableStore | None = field(default=None, init=False)
    _party: Party | None = field(default=None, init=False)
    _peer: Peer | None = field(default=None, init=False)
    _kept: dict[object, Any] = field(default_factory=dict, init=False)

    def hold(self, table: Table, label: str | None) -> None:
        self._store, self.label, self._kept = TableStore(table, self.frugal), label, {}

    def table(self, among: Among | None = None) -> Table:
        table = self._in_turn(self._store).table
        if among is None:
            return table
        return self.kept(
            among.envelope.tobytes(), lambda: matched_rows(self.name, self.post, table, among)
        )

    def kept(self, key: object, make: Callable[[], Held]) -> Held:
        """What several queries of one stage need, until `begin_training`."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def prepare(self, rows: Rows, request: Preparation, model: Model) -> Learner:
        """The table stays, as the schema may yet be narrowed."""
        self.prepared, self._kept = self._learner_of(rows, request, model), {}
        self._peer = Peer(self.name, self.prepared, self.post) if request.as_peer else None
        return self.prepared

    def join(self, request: Joining, mailbox: Mailbox) -> Party:
        self._party = self._party_of(request, mailbox)
        self.drop_table()
        return self._party

    def forget(self) -> None:
        """After a refusal, nothing that was prepared may serve a later query."""
        self._store = self.prepared = self._party = self._peer = None

    def drop_table(self) -> None:
        self._store = None

    def begin_training(self) -> None:
        """The valuation is over, and its copy of the rows would double the site's memory."""
        self._store, self._kept = None, {}
        vars(self.learner).pop("valued_rows", None)

    @property
    def learner(self) -> Learner:
        return self._in_turn(self.prepared)

    @property
    def party(self) -> Party:
        return self._in_turn(self._party)

    @property
    def peer(self) -> Peer:
        return self._in_turn(self._peer)

    @cached_property
    def ring_masks(self) -> RingMasks:
        return RingMasks(self.name, self.post, self.secret)

    @cached_property
    def masking(self) -> "Masking":
        from fedmerit.holdings.masking import Masking

        return Masking(self.name, self.post, self.folder / SECRETS if self.folder else None)

    def _learner_of(self, rows: Rows, request: Preparation, model: Model) -> Learner:
        return Learner(
            self.name, rows, request, model, self.workers, self.rule, self.guarded, self.is_private
        )

    def _party_of(self, request: Joining, mailbox: Mailbox) -> Party:
        return Party(self.name, self.table(), request, mailbox, self.rule, self.folder)

    def _in_turn(self, held: Held | None) -> Held:
        if held is None:
            raise self.out_of_turn()
        return held

    def out_of_turn(self) -> RunError:
        return RunError(f"Site {quoted(self.name)} got a request out of turn.")
