"""Vertical studies. Their parties exchange values about each person, sealed from the analyst."""

import numpy as np
from numpy.typing import ArrayLike

from fedmerit.fairness.queries import Hiding, behind_counts
from fedmerit.fairness.records import Counting
from fedmerit.fairness.small_cells import SmallCells
from fedmerit.federation.messages import Prepared, Routed
from fedmerit.federation.query import NOBODY, Query, are_envelopes, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.vertical.messages import Joining, Matching, Operation, Predicting
from fedmerit.vertical.party.alignment import Alignment, Mailbox
from fedmerit.vertical.party.evaluation import predict
from fedmerit.vertical.party.operations import run_operation
from fedmerit.vertical.party.party import Party

_SEALED = (
    "What goes to other parties is about single people. The analyst's counts are of all who match."
)


class _Routing(Query):
    reply = Routed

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

    def compute(self, site: SiteData) -> Routed:
        box = Mailbox(site.name, site.post, self.mail)
        return box.reply(getattr(Alignment(site.name, site.table(), self, box), self.operation)())


@registered
class Join(Joining, Query):
    name = permission = "join"
    prepares = True
    reply = Prepared
    leaves = (
        "The number of matched people and, from the label holder, how well each input predicts "
        "the label."
    )
    behind = "Enough people are held out, and enough train."

    def compute(self, site: SiteData) -> Prepared:
        mailbox = Mailbox(site.name, site.post, self.mail)
        party = site.make(Party, site.name, site.table(), self, mailbox, site.rule, site.folder)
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

    def compute(self, site: SiteData) -> Routed:
        return run_operation(site.role(Party), self, Mailbox(site.name, site.post, self.mail))

    def suppress(self, reply: Routed, site: SiteData) -> Routed:
        if self.count is None or "sums" not in reply.clear:
            return reply

        def count(other: Counting, people: bool) -> np.ndarray:
            return self.model_copy(update={"count": other}).compute(site).clear["sums"]

        hiding = Hiding(SmallCells(site.rule, site.role(Party).secret), count)
        sums, step = hiding.sums(self.count, reply.clear["sums"])
        return reply.model_copy(
            update={"clear": {"sums": sums, "rounded_to": np.array([step], float)}}
        )

    def people(self, reply: Routed, site: SiteData) -> ArrayLike:
        if self.count is None or "sums" not in reply.clear:
            return [len(site.role(Party).rows["validation"])]
        return behind_counts(self.count, reply.clear["sums"])


@registered
class Predict(Predicting, _Routing):
    name = permission = "predict"
    leaves = (
        "To the label holder: this party's part of a finished model's output for each matched person. The "
        "label holder keeps the predictions. To the analyst: how many."
    )
    behind = _SEALED

    def compute(self, site: SiteData) -> Routed:
        box = Mailbox(site.name, site.post, self.mail)
        return box.reply(predict(site.name, site.table(), self, box, site.folder))
