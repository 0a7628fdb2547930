"""Valuation as an analysis. `measuring` observes each round, and this does the rest."""

from collections.abc import Sequence
from typing import Any, ClassVar

from fedmerit.analysis import Analysis, Session
from fedmerit.core.text import Data
from fedmerit.models.family import Setup
from fedmerit.models.registry import family_named
from fedmerit.models.training.records import (
    Alone,
    Plan,
    Record,
    Round,
    first_of,
    of_kind,
    own_rounds,
)
from fedmerit.valuation import cautions
from fedmerit.valuation.aumann_shapley.records import RowValues
from fedmerit.valuation.aumann_shapley.value import value_rows
from fedmerit.valuation.flags import find_flags
from fedmerit.valuation.measures import AUMANN_SHAPLEY
from fedmerit.valuation.planning import with_measures
from fedmerit.valuation.results import (
    CONTRIBUTIONS,
    add_advice,
    add_contributions,
    add_peer_values,
    add_valuation,
    contributions_csv,
)
from fedmerit.valuation.values import value_by_rows, value_sites


class ValuationAnalysis(Analysis):
    records = (RowValues,)
    queries = ("fedmerit.valuation.aumann_shapley.queries",)
    sections: ClassVar = {
        90: "fedmerit/valuation/advice.html",
        110: "fedmerit/valuation/section.html",
    }

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        return with_measures(setup, plan, family_named(plan.model))

    def before_training(self, run: Session) -> None:
        if not (size := run.plan.basis) or first_of(run.loop.records, RowValues):
            return

        def value() -> RowValues:
            unsafe = run.family.unsafe_columns(run.federation, run.model)
            return value_rows(run.federation, run.stored.table, size, unsafe)

        run.loop.status("Valuing the sites' rows.")
        run.loop.commit(run.loop.attempt(value))

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        rounds, alone = own_rounds(records)[1:], of_kind(records, Alone)[0]
        stayed, by_rows = plan.without(rounds[-1].lost), first_of(records, RowValues)
        valuations = {
            name: value_by_rows(plan, by_rows, rounds[: plan.settings["rounds"]])
            if by_rows and name == AUMANN_SHAPLEY
            else value_sites(name, plan, [r for r in of_kind(records, Round) if r.number])
            for name in plan.measures
        }
        results["flags"] = find_flags(stayed, rounds, alone, valuations, by_rows)
        first = [
            *cautions.verdicts(results["model"], results["chance"], valuations),
            *cautions.doubts(stayed, rounds, alone, valuations),
        ]
        last = cautions.omissions(stayed, rounds, alone, valuations, by_rows)
        results["warnings"][:0] = [notice.model_dump() for notice in first]
        results["warnings"] += [notice.model_dump() for notice in last]
        if valuations:
            add_contributions(results, stayed, valuations)
        if by_rows:
            add_valuation(results, stayed, by_rows, valuations[AUMANN_SHAPLEY])
        if valuations and plan.graph is not None:
            add_peer_values(results, plan, rounds, valuations)
        if plan.statistics is not None:
            add_advice(results, plan.statistics)

    def files(self, results: Data) -> dict[str, bytes]:
        return {CONTRIBUTIONS: contributions_csv(results)}


VALUATION = ValuationAnalysis()
