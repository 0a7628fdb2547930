"""What a party can be asked. Parties exchange values about each person, sealed from the analyst."""

from abc import abstractmethod
from functools import reduce
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.files import csv_bytes, write_atomically
from fedmerit.core.registry import load
from fedmerit.core.runtime import require_extra
from fedmerit.data.encoding import Rows, encode
from fedmerit.data.schema import Schema
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.fairness.queries import Counting, Hiding, behind_counts
from fedmerit.fairness.small_cells import SmallCells
from fedmerit.federation.messages import Prepared, Routed
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.query import NOBODY, are_envelopes, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.network.backprop import design_matrix
from fedmerit.runs.study.vertical import BY_PAILLIER, SPLIT_FAMILIES
from fedmerit.vertical.mail import Arrays, Mailbox, WithMail
from fedmerit.vertical.party.alignment import Alignment, Matching, unpack_ids
from fedmerit.vertical.party.operations import Operation, unknown_operation
from fedmerit.vertical.party.party import Joining, OwnColumns, Party
from fedmerit.vertical.split_network import precision_of

PREDICTIONS = "predictions"
# By protocol, and by whether the model is boosted. Named, so that only a party imports them.
_OPERATIONS = {
    ("split", False): "fedmerit.vertical.party.split:SplitOperations",
    ("vfb2", False): "fedmerit.vertical.party.split:SplitOperations",
    ("paillier", False): "fedmerit.vertical.party.encrypted:PaillierOperations",
    ("secureml", False): "fedmerit.vertical.party.encrypted:SecureMlOperations",
    ("split", True): "fedmerit.vertical.party.trees:TreeOperations",
    ("secureboost", True): "fedmerit.vertical.party.encrypted:SecureBoostOperations",
}
_SEALED = (
    "What goes to other parties is about single people. The analyst's counts are of all who match."
)


class _Routing(WithMail):
    reply = Routed

    @abstractmethod
    def run(self, site: SiteData, box: Mailbox) -> Arrays | None:
        """Write to other parties, and return what is for the analyst."""

    def compute(self, site: SiteData) -> Routed:
        clear = self.run(site, box := self.mailbox(site))
        return Routed(mail=box.sent, clear=clear or {})

    def people(self, reply: Routed, site: SiteData) -> ArrayLike:
        return NOBODY

    def accepts(self, reply: Routed) -> bool:
        return are_envelopes(reply.mail)


@registered
class Align(Matching, _Routing):
    name = permission = "align"
    leaves = (
        "To the other parties: which people it shares with them, and any labels and sensitive groups that it "
        "has for them. To the analyst: how many."
    )
    behind = _SEALED

    def run(self, site: SiteData, box: Mailbox) -> Arrays | None:
        return getattr(Alignment(site.table(), self, box), self.operation)()


@registered
class Join(Joining):
    name = permission = "join"
    prepares = True
    reply = Prepared
    leaves = (
        "The number of matched people and, from the label holder, how well each input predicts "
        "the label."
    )
    behind = "Enough people are held out, and enough train."

    def compute(self, site: SiteData) -> Prepared:
        party = site.make(Party, site, self)
        site.drop_table()
        return site.take_role(party).ready()

    def people(self, reply: Prepared, site: SiteData) -> ArrayLike:
        return [reply.rows_train, reply.rows_validation]

    def accepts(self, reply: Prepared) -> bool:
        return reply.rows_train > 0 and reply.groups != 1


@registered
class PartyOperation(Operation, _Routing):
    name = permission = "move"
    leaves = (
        "To the other parties: values for each matched person, as the protocol has them. To the analyst: "
        "scores, any counts by sensitive group, and this party's weights."
    )
    behind = (
        "What goes to other parties is about single people. Scores are over all the held-out "
        "people, and small counts are hidden."
    )

    def run(self, site: SiteData, box: Mailbox) -> Arrays | None:
        party = site.role(Party)
        protocol, family = party.roles.protocol, SPLIT_FAMILIES.get(party.setup.model.name)
        if family is None or (protocol, family.is_boosted) not in _OPERATIONS:
            raise unknown_operation(party)
        if protocol in BY_PAILLIER:
            require_extra("paillier", f"--protocol {protocol}")
        return load(_OPERATIONS[protocol, family.is_boosted])(party, self, box).run()

    def suppress(self, reply: Routed, site: SiteData) -> Routed:
        if self.count is None or "sums" not in reply.clear:
            return reply

        def count(other: Counting, people: bool) -> np.ndarray:
            return self.model_copy(update={"count": other}).compute(site).clear["sums"]

        hiding = Hiding(SmallCells(site.rule, site.role(Party).secret), count)
        sums, step = hiding.sums(self.count, reply.clear["sums"])
        return Routed(mail=reply.mail, clear={"sums": sums, "rounded_to": np.array([step], float)})

    def people(self, reply: Routed, site: SiteData) -> ArrayLike:
        if self.count is None or "sums" not in reply.clear:
            return [len(site.role(Party).rows["validation"])]
        return behind_counts(self.count, reply.clear["sums"])


@registered
class Predict(OwnColumns, _Routing):
    """Send the label holder your part of a finished model's output or, as that holder, add the parts."""

    name = permission = "predict"
    leaves = (
        "To the label holder: this party's part of a finished model's output for each matched person. The "
        "label holder keeps the predictions. To the analyst: how many."
    )
    behind = _SEALED
    operation: Literal["send_part", "combine"]
    weights: dict[str, np.ndarray]

    def run(self, site: SiteData, box: Mailbox) -> Arrays | None:
        holder, schema = self.roles.label_holder, self.agreed
        table = self.table_of(site, unpack_ids(box.read("common", holder)))
        if self.operation == "send_part":
            for feature in schema.features:
                table.require(feature.name, "the model")
            rows, weights = encode(table, schema, labelled=False), self.weights["own"]
            box.write("parts", holder, values=party_part(self.model, schema, rows, weights))
            return None
        if site.name != holder or site.folder is None:
            raise RunError(
                f"Site {quoted(site.name)} is no real site with the label, and keeps no predictions."
            )
        shape, ids = box.read("parts")["values"].shape, table.require(self.id, "--id")
        parts = [box.array("parts", party, *shape) for party in self.roles.parties]
        outputs = combined(self.model, self.weights, parts)
        columns = TASKS[schema.target.task].predictions(outputs, schema.target)
        cells = ids.cells.gather(ids.codes), *(own.tolist() for own in columns.values())
        (folder := site.folder / PREDICTIONS).mkdir(exist_ok=True)
        number = 1 + max((int(p.stem) for p in folder.glob("*.csv") if p.stem.isdigit()), default=0)
        content = csv_bytes(("id", *columns), zip(*cells, strict=True))
        write_atomically(folder / f"{number}.csv", content)
        return {"file": np.array([number], float)}


def party_part(spec: ModelSpec, schema: Schema, rows: Rows, weights: np.ndarray) -> np.ndarray:
    """`[rows, width]`: what one party adds to a finished model's prediction."""
    inputs = design_matrix(rows, schema, precision_of(spec))
    return load(SPLIT_FAMILIES[spec.name].code).party_part(inputs, weights)


def combined(spec: ModelSpec, tensors: Arrays, parts: list[np.ndarray]) -> np.ndarray:
    """`[rows, outputs]`."""
    return load(SPLIT_FAMILIES[spec.name].code).combined(spec, tensors, reduce(np.add, parts))
