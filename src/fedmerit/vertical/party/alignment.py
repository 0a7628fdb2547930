"""Named arrays in sealed envelopes, which the coordinator carries from party to party.

Finding the people whom every party knows, by private set intersection.

The label holder is the client, and each other party a server. It learns which of its own
ids each of them has; they learn only the ids that all have.
"""

import json
from collections.abc import Iterable, Mapping

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.randomness import stream
from fedmerit.data.encoding import encode_labels, group_cells
from fedmerit.data.persons import id_style, read_ids
from fedmerit.data.reading.table import Table
from fedmerit.data.schema import Target
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.data.summarising import labelled_rows
from fedmerit.federation.crypto.envelopes import Channel
from fedmerit.federation.messages import Among, Mail, Routed
from fedmerit.federation.site import sampling
from fedmerit.vertical.crypto import psi
from fedmerit.vertical.messages import Matching

Arrays = dict[str, np.ndarray]


class Mailbox:
    def __init__(self, name: str, channel: Channel, mail: Mail) -> None:
        self._name, self._channel, self._mail = name, channel, mail
        self._sent: Mail = {}

    def senders(self, topic: str) -> list[str]:
        return sorted(self._mail.get(topic, ()))

    def read(self, topic: str, sender: str | None = None) -> Arrays:
        """By default, what this party wrote to itself."""
        sender = sender or self._name
        envelope = self._mail.get(topic, {}).get(sender)
        content = (
            None if envelope is None else self._channel.open(sender, topic, envelope.tobytes())
        )
        try:
            return safetensors.numpy.load(content or b"")
        except SafetensorError:
            raise self.malformed(sender) from None

    def array(self, topic: str, sender: str, name: str, shape: tuple[int, ...]) -> np.ndarray:
        found = self.read(topic, sender).get(name)
        if found is None or found.shape != shape or not np.isfinite(found).all():
            raise self.malformed(sender)
        return found

    def write(
        self, topic: str, recipients: Iterable[str], arrays: Mapping[str, np.ndarray]
    ) -> None:
        content = safetensors.numpy.save({n: np.ascontiguousarray(a) for n, a in arrays.items()})
        for party in recipients:
            sealed = self._channel.seal(party, topic, content)
            self._sent.setdefault(topic, {})[party] = np.frombuffer(sealed, np.uint8)

    def reply(self, clear: Arrays | None) -> Routed:
        return Routed(mail=self._sent, clear=clear or {})

    def malformed(self, sender: str) -> RunError:
        return RunError(
            f"Site {quoted(self._name)} got a malformed message from site {quoted(sender)}. Check that "
            "both run the same fedmerit, with the kits that the run started with."
        )


class Alignment:
    """A method for each operation of `Align`."""

    def __init__(self, name: str, table: Table, request: Matching, mailbox: Mailbox) -> None:
        self._name, self._table, self._request, self._mailbox = name, table, request, mailbox
        self._ids, self._roles = self._read_ids(table), request.roles

    def _read_ids(self, table: Table) -> list[str]:
        return read_ids(table, self._request.ids.get(self._name, ""), self._request.as_numbers)

    @property
    def _target(self) -> Target:
        if self._request.target is None:
            raise self._mailbox.malformed(self._name)
        return self._request.target

    def id_style(self) -> Arrays:
        psi.require_library()
        return {"style": id_style(self._ids)}

    def psi_request(self) -> None:
        request, key = psi.create_request(sorted(self._ids))
        self._mailbox.write("psi request", self._roles.passive, {"ids": _array(request)})
        self._mailbox.write("psi key", [self._name], {"key": _array(key)})

    def psi_response(self) -> None:
        holder = self._roles.label_holder
        request = self._mailbox.read("psi request", holder)["ids"].tobytes()
        try:
            setup, response = psi.respond(request, self._ids)
        except ValueError:
            raise self._mailbox.malformed(holder) from None
        self._mailbox.write(
            "psi response", [holder], {"setup": _array(setup), "response": _array(response)}
        )

    def intersect(self) -> Arrays:
        ids, key = sorted(self._ids), self._mailbox.read("psi key")["key"].tobytes()
        shared = []
        for party in self._roles.passive:
            setup = self._mailbox.read("psi response", party)["setup"]
            response = self._mailbox.array(
                "psi response", party, "response", (len(ids) * psi.POINT_BYTES,)
            )
            try:
                shared.append(psi.intersection(key, setup.tobytes(), response.tobytes()))
            except ValueError:
                raise self._mailbox.malformed(party) from None
        common = [ids[place] for place in sorted(set.intersection(*shared))]
        self._mailbox.write("common", self._roles.parties, {"ids": pack_ids(common)})
        return {"shared": np.array([*map(len, shared), len(common)], float)}

    def send_labels(self) -> None:
        """Send the label holder this party's labels and sensitive groups, if it has any."""
        common, target = (
            unpack_ids(self._mailbox.read("common", self._roles.label_holder)),
            self._target,
        )
        parts = {}
        if target.key in self._table.columns:
            if self._request.label_epsilon and self._name != self._roles.label_holder:
                raise InputError(
                    f"Site {quoted(self._name)}, column {quoted(target.name)}: its true labels would go to "
                    f"{quoted(self._roles.label_holder)}. With --label-epsilon, keep the label in one file."
                )
            labelled = labelled_rows(self._table, target.name)
            ids = self._read_ids(labelled)
            known = dict(zip(ids, encode_labels(labelled, target).tolist(), strict=True))
            parts["labels"] = np.array([known.get(key, 0) for key in common], float)
            parts["labelled"] = np.array([key in known for key in common])
        rows = rows_of(self._table, self._ids, common)
        for index, (holder, grouping) in enumerate(self._request.groupings):
            if holder == self._name:
                parts[f"groups {index}"] = group_cells(rows, [grouping])
        if parts:
            self._mailbox.write("outcomes", [self._roles.label_holder], parts)

    def hold_out(self) -> Arrays:
        request, mailbox, common = (
            self._request,
            self._mailbox,
            unpack_ids(self._mailbox.read("common")),
        )
        labels, cells, size = (
            np.full(len(common), np.nan),
            np.zeros(len(common), int),
            (len(common),),
        )
        for party in (
            p for p in mailbox.senders("outcomes") if "labels" in mailbox.read("outcomes", p)
        ):
            own, known = (
                mailbox.array("outcomes", party, name, size) for name in ("labels", "labelled")
            )
            if differing := int((known & ~np.isnan(labels) & ~np.isclose(own, labels)).sum()):
                raise InputError(
                    f"Site {quoted(party)}, column {quoted(self._target.name)}: its label differs from "
                    f"another party's for {differing:,} people. Correct them, or keep the label in one file."
                )
            labels = np.where(known, own, labels)
        for index, (holder, grouping) in enumerate(request.groupings):
            cells = cells * len(grouping.names) + mailbox.array(
                "outcomes", holder, f"groups {index}", size
            )
        kept = np.flatnonzero(~np.isnan(labels))
        if len(kept):
            by_class, random = (
                TASKS[self._target.task].has_classes,
                stream(request.seed, "hold out"),
            )
            # Every party learns who is held out, and a split by class would tell of their labels.
            strata = np.zeros(len(kept)) if request.label_epsilon else labels[kept]
            held = sampling.hold_out(strata, by_class, request.holdout, random)
            mailbox.write(
                "samples",
                self._roles.parties,
                {"ids": pack_ids([common[i] for i in kept]), "held": held},
            )
            mailbox.write("labels", [self._name], {"labels": labels[kept], "cells": cells[kept]})
        return {"labelled": np.array([len(kept), len(np.unique(labels[kept]))], float)}


def matched_rows(name: str, channel: Channel, table: Table, among: Among) -> Table:
    mailbox = Mailbox(name, channel, {"common": {among.lead: among.envelope}})
    common = set(unpack_ids(mailbox.read("common", among.lead)))
    return table.take(
        np.flatnonzero([key in common for key in read_ids(table, among.id, among.as_numbers)])
    )


def rows_of(table: Table, own: list[str], wanted: list[str]) -> Table:
    places = {key: place for place, key in enumerate(own)}
    return table.take(np.array([places[key] for key in wanted], int))


def pack_ids(ids: list[str]) -> np.ndarray:
    return _array(json.dumps(ids).encode())


def unpack_ids(arrays: Arrays) -> list[str]:
    return json.loads(arrays["ids"].tobytes())


def _array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)
