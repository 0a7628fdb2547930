"""Finding the people whom every party knows, by private set intersection, and gathering their labels.

The label holder is the client, and each other party a server. It learns which of its own
ids each of them has; they learn only the ids that all have.
"""

import json
from typing import Literal

import numpy as np
from pydantic import Field

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.randomness import stream
from fedmerit.data.agreeing.summarising import labelled_rows
from fedmerit.data.encoding import encode_labels, group_cells
from fedmerit.data.reading.identities import id_style, read_ids
from fedmerit.data.reading.table import Table
from fedmerit.data.schema import Grouping, Target
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.crypto import Channel
from fedmerit.federation.messages import Among
from fedmerit.federation.site.sampling import hold_out
from fedmerit.models.stored import Roles
from fedmerit.vertical.crypto import psi
from fedmerit.vertical.mail import Arrays, Mailbox, WithMail


class Matching(WithMail):
    """Take one step toward a list of the people whom every party has."""

    operation: Literal[
        "id_style", "psi_request", "psi_response", "intersect", "send_labels", "hold_out"
    ]
    roles: Roles
    ids: dict[str, str]
    as_numbers: bool
    label: str
    target: Target | None = None
    groupings: tuple[tuple[str, Grouping], ...] = ()
    holdout: float = Field(gt=0, lt=1)
    seed: int
    label_epsilon: float | None = Field(default=None, ge=0.1, le=20)


class Alignment:
    """A method for each operation of `Matching`."""

    def __init__(self, table: Table, request: Matching, box: Mailbox) -> None:
        self._table, self._request, self._box = table, request, box
        self._roles, self._holder = request.roles, request.roles.label_holder
        self._ids = self._read_ids(table)

    def _read_ids(self, table: Table) -> list[str]:
        return read_ids(table, self._request.ids.get(self._box.name, ""), self._request.as_numbers)

    @property
    def _target(self) -> Target:
        if self._request.target is None:
            raise self._box.malformed()
        return self._request.target

    def id_style(self) -> Arrays:
        psi.require_library()
        return {"style": id_style(self._ids)}

    def psi_request(self) -> None:
        request, key = map(_array, psi.create_request(sorted(self._ids)))
        self._box.write("psi request", *self._roles.passive, ids=request)
        self._box.write("psi key", self._box.name, key=key)

    def psi_response(self) -> None:
        request = self._box.read("psi request", self._holder)["ids"].tobytes()
        try:
            setup, response = map(_array, psi.respond(request, self._ids))
        except ValueError:
            raise self._box.malformed(self._holder) from None
        self._box.write("psi response", self._holder, setup=setup, values=response)

    def intersect(self) -> Arrays:
        ids, key, shared = sorted(self._ids), self._box.read("psi key")["key"].tobytes(), []
        for party in self._roles.passive:
            setup = self._box.read("psi response", party)["setup"]
            response = self._box.array("psi response", party, len(ids) * psi.POINT_BYTES)
            try:
                shared.append(psi.intersection(key, setup.tobytes(), response.tobytes()))
            except ValueError:
                raise self._box.malformed(party) from None
        common = [ids[place] for place in sorted(set.intersection(*shared))]
        self._box.write("common", *self._roles.parties, ids=_packed(common))
        return {"shared": np.array([*map(len, shared), len(common)], float)}

    def send_labels(self) -> None:
        """Send the label holder this party's labels and sensitive groups, if it has any."""
        name, target, parts = self._box.name, self._target, {}
        common = unpack_ids(self._box.read("common", self._holder))
        if target.key in self._table.columns:
            if self._request.label_epsilon and name != self._holder:
                raise InputError(
                    f"Site {quoted(name)}, column {quoted(target.name)}: its true labels would go to "
                    f"{quoted(self._holder)}. With --label-epsilon, keep the label in one file."
                )
            labelled = labelled_rows(self._table, target.name)
            labels = encode_labels(labelled, target)
            known = dict(zip(self._read_ids(labelled), labels, strict=True))
            parts["labels"] = np.array([known.get(key, 0) for key in common], float)
            parts["labelled"] = np.array([key in known for key in common])
        rows = rows_of(self._table, self._ids, common)
        for index, (party, grouping) in enumerate(self._request.groupings):
            if party == name:
                parts[f"groups {index}"] = group_cells(rows, [grouping])
        if parts:
            self._box.write("outcomes", self._holder, **parts)

    def hold_out(self) -> Arrays:
        request, box, common = self._request, self._box, unpack_ids(self._box.read("common"))
        labels, cells = self._gathered_labels(len(common)), np.zeros(len(common), int)
        for index, (party, grouping) in enumerate(request.groupings):
            own = box.array("outcomes", party, len(common), name=f"groups {index}")
            cells = cells * len(grouping.names) + own
        if len(kept := np.flatnonzero(~np.isnan(labels))):
            # Every party learns who is held out, and a split by class would tell of their labels.
            strata = np.zeros(len(kept)) if request.label_epsilon else labels[kept]
            by_class = TASKS[self._target.task].has_classes
            held = hold_out(strata, by_class, request.holdout, stream(request.seed, "hold out"))
            ids = _packed([common[place] for place in kept])
            box.write("samples", *self._roles.parties, ids=ids, held=held)
            box.write("labels", box.name, labels=labels[kept], cells=cells[kept])
        return {"labelled": np.array([len(kept), len(np.unique(labels[kept]))], float)}

    def _gathered_labels(self, people: int) -> np.ndarray:
        """NaN where no party has one."""
        labels, box = np.full(people, np.nan), self._box
        for party in sorted(box.received.get("outcomes", ())):
            if "labels" not in box.read("outcomes", party):
                continue
            own = box.array("outcomes", party, people, name="labels")
            known = box.array("outcomes", party, people, name="labelled")
            if differing := int((known & ~np.isnan(labels) & ~np.isclose(own, labels)).sum()):
                raise InputError(
                    f"Site {quoted(party)}, column {quoted(self._target.name)}: its label differs from "
                    f"another party's for {differing:,} people. Correct them, or keep the label in one file."
                )
            labels = np.where(known, own, labels)
        return labels


def matched_rows(name: str, channel: Channel, table: Table, among: Among) -> Table:
    mailbox = Mailbox(name, channel, {"common": {among.lead: among.envelope}})
    common = set(unpack_ids(mailbox.read("common", among.lead)))
    ids = read_ids(table, among.id, among.as_numbers)
    return table.take(np.flatnonzero([key in common for key in ids]))


def rows_of(table: Table, own: list[str], wanted: list[str]) -> Table:
    places = {key: place for place, key in enumerate(own)}
    return table.take(np.array([places[key] for key in wanted], int))


def unpack_ids(arrays: Arrays) -> list[str]:
    return json.loads(arrays["ids"].tobytes())


def _packed(ids: list[str]) -> np.ndarray:
    return _array(json.dumps(ids).encode())


def _array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)
