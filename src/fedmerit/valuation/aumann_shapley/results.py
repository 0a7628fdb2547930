"""The results that follow from the ledger's record of the Aumann-Shapley value."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedmerit.core.randomness import stream
from fedmerit.models.training.records import (
    Plan,
    Record,
    first_of,
    left_out_of,
    own_rounds,
)
from fedmerit.valuation.aumann_shapley.basis import GROUPS
from fedmerit.valuation.aumann_shapley.findings import Findings
from fedmerit.valuation.aumann_shapley.merit import Merit, measured_of
from fedmerit.valuation.aumann_shapley.records import MOST_UNEXPLAINED, RowValues
from fedmerit.valuation.values import Draws, Valuation, margin

# In standard errors. The jackknife overstates them where there is no signal, so this is a strict test.
_LEAST_GAIN, _LEAST_NOISED_GAIN = 1.0, 2.0


def read(plan: Plan, records: Sequence[Record]) -> "RowResults | None":
    """None unless the run valued its rows."""
    record = first_of(records, RowValues)
    return RowResults(plan, record, records) if record else None


@dataclass(frozen=True)
class RowResults:
    plan: Plan
    record: RowValues
    records: Sequence[Record]

    @cached_property
    def merit(self) -> Merit:
        sites, measured = list(self.record.sites), measured_of(self.record)
        return Merit.of(sites, measured, self.plan.owners, left_out_of(self.records))

    @cached_property
    def findings(self) -> Findings:
        return Findings(self.plan, self.record, self.merit, self.is_measurable)

    @cached_property
    def gain(self) -> tuple[float, float]:
        """And its error."""
        sites = self.record.sites.values()
        errors = np.array([own.errors for own in sites])
        error = np.linalg.norm(errors if self.record.is_noised else errors.sum(axis=0))
        return sum(own.value for own in sites), float(error)

    @property
    def is_measurable(self) -> bool:
        least = _LEAST_NOISED_GAIN if self.record.is_noised else _LEAST_GAIN
        return self.gain[0] > least * self.gain[1]

    @cached_property
    def found(self) -> Valuation:
        plan, sites = self.plan, self.record.sites
        rounds = own_rounds(self.records)[1:][: plan.settings["rounds"]]
        values, draws = self.merit.values(self.gain[0]), self.merit.draws(*self.gain)
        if not self.is_measurable:
            values = np.array([own.value for own in sites.values()])
            noise = stream(0, "merit").normal(size=draws.shape)
            draws = values + noise * [np.linalg.norm(own.errors) for own in sites.values()]
        places, table = plan.places(sites), np.zeros((1 + len(draws), len(plan.sites)))
        table[:, places] = [values, *draws]
        scorers, by_scorer = list(plan.without(rounds[-1].lost).scorers), None
        if any(all(s in own.by_judge for s in scorers) for own in sites.values()):
            by_scorer = np.zeros((len(plan.sites), len(scorers)))
            by_scorer[places] = [
                [own.by_judge.get(s, 0) for s in scorers] for own in sites.values()
            ]
        noised = self.record.is_noised
        source = "sampling of rows and " + ("privacy noise" if noised else "choice of folds")
        return Valuation(
            history=np.tile(
                table[0], (len(rounds), 1)
            ),  # It is taken once, and stands in every round.
            values=table[0],
            estimator="noised sums" if noised else "path integral",
            by_scorer=by_scorer,
            draws=Draws(source, table[1:]),
            is_noise=not self.is_measurable,
        )

    def add_results(self, results: dict[str, Any]) -> None:
        record, (gain, error), missed = self.record, self.gain, self.record.unexplained
        inputs, reach = record.inputs or self.plan.basis, float(margin(error, GROUPS - 1))
        assert inputs
        results["valuation"] = {
            "gain": gain,
            "gain_low": gain - reach,
            "gain_high": gain + reach,
            "measurable": self.is_measurable,
            "adds_up": None if missed is None else missed <= MOST_UNEXPLAINED,
            "unit": "people" if self.plan.settings.get("person") else "rows",
            "standard": "typical row",
            "noised": record.is_noised,
            "folds": record.folds,
            "penalty": record.penalty,
            "inputs": inputs.linear,
            "random_features": inputs.features,
            "sites": {site: self._of_site(site) for site in record.sites},
        }
        if self.is_measurable and any(own.leverage for own in record.sites.values()):
            results["valuation"]["outlook"] = self._outlook()
        results["warnings"][:0] = [
            notice.model_dump() for notice in self.findings.cautions(results)
        ]

    def _of_site(self, site: str) -> dict[str, Any]:
        own, typical = self.record.sites[site], self.findings.typical_slopes.get(site)
        return {
            "counted": round(own.counted, 6),
            "copies": own.copies,
            "near_copies": own.near_copies,
            "design_effect": own.design_effect,
            "shared": max(0.0, round(own.units - own.counted * own.design_effect, 3)),
            "measured": own.value,
            **(self.merit.figures(site) if self.is_measurable else {}),
            "calibration_slope": own.slope and own.slope[0],
            "typical_slope": typical and typical[0],
        }

    def _outlook(self) -> dict[str, Any]:
        """Further rows bring less than the first, by the share of the information that they already have."""
        sites = self.record.sites
        whole, doubling = sum(own.leverage or 0 for own in sites.values()), dict[str, Any]()
        for site, own in sites.items():
            # More of such labels would not lower the loss as more right ones do.
            is_sound = own.leverage and site not in self.findings.doubted
            gain = (own.leverage or 0) / (1 + (own.leverage or 0) / whole)
            doubling[site] = float(f"{gain:.3g}") if is_sound else None
        kinds = [kind.model_dump(exclude_defaults=True) for kind in self.record.kinds]
        return {"doubling": doubling, "kinds": kinds}
