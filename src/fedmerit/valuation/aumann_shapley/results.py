"""What the ledger holds of the Aumann-Shapley value, and the results, flags and cautions that follow."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Literal

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.text import Data
from fedmerit.models.training.records import (
    BasisSize,
    Plan,
    Record,
    RoundRecord,
    first_of,
    own_rounds,
)
from fedmerit.valuation.aumann_shapley.basis import GROUPS
from fedmerit.valuation.flags import Evidence, Flag, duplicates
from fedmerit.valuation.measures import AUMANN_SHAPLEY
from fedmerit.valuation.values import Source, Uncertainty, Valuation

# The share of their size by which the sites' own values may miss their total.
MOST_UNEXPLAINED = 1e-3
# In standard errors. The jackknife overstates them where there is no signal, so this is a strict test.
_LEAST_GAIN = 1.0
# The chance that a run of like sites flags any, and the least difference in slope that matters.
_LEVEL, _LEAST_DIFFERENCE = 0.005, 0.2
_NOTABLE_COPIES = 0.05
# The least part of the model's gain in log loss that the values must account for.
_LEAST_COVERED, _NOTABLE_GAIN = 0.4, 0.02


class ValuedInputs(BasisSize):
    """Those that were used. Too few people in some fold stood behind the `merged` columns and classes."""

    merged: tuple[str, ...] = ()
    rare_classes: tuple[str, ...] = ()


class Overlap(Frozen):
    """Two sites that hold about this many of the same rows."""

    sites: tuple[str, str]
    rows: float


class ValuedSite(Frozen):
    """
    Attributes:
        units: Its rows or people, without its own copies.
        copies: The rows dropped as copies.
        weight: That of each unit; below 1 if another site holds some of them too.
        errors: By replicate. Their squares add up to the value's variance.
        slope: The calibration slope of its rows under the model fitted without them, and its error.
        by_judge: Its value as each site's rows see it.
    """

    units: int
    copies: int
    weight: float
    value: float
    errors: tuple[float, ...]
    slope: tuple[float, float] | None = None
    by_judge: dict[str, float] = Field(default_factory=dict)


class RowValues(RoundRecord):
    """
    Attributes:
        penalty: The ridge penalty at which the held-out loss is least, and the path ends.
        unexplained: How far the sites' own values miss their total, as a share of their size.
        corrected: The sites that misreported, and whose values come from their masked sums instead.
    """

    kind: Literal["row-values"] = "row-values"
    sites: dict[str, ValuedSite]
    overlaps: tuple[Overlap, ...]
    folds: int
    penalty: float
    unexplained: float | None = None
    corrected: tuple[str, ...] = ()
    inputs: ValuedInputs | None = None


def read(plan: Plan, records: Sequence[Record]) -> "RowResults | None":
    """None unless the run valued its rows."""
    if (record := first_of(records, RowValues)) is None:
        return None
    rounds = own_rounds(records)[1:][: plan.settings["rounds"]]
    scorers = list(plan.without(rounds[-1].lost).scorers)
    if not any(own.by_judge.keys() >= {*scorers} for own in record.sites.values()):
        scorers = []
    table = np.zeros((len(plan.sites), 1 + GROUPS + len(scorers)))
    for row, site in zip(table, plan.sites, strict=True):
        if own := record.sites.get(site):
            row[:] = own.value, *own.errors, *(own.by_judge.get(scorer, 0) for scorer in scorers)
    if plan.owners:
        split = plan.split(sorted({plan.owners.get(site, site) for site in plan.sites}))
        table = split @ ((split > 0).T @ table)
    values, errors = table[:, 0], table[:, 1 : 1 + GROUPS]
    uncertainty = Uncertainty({"sampling of rows and choice of folds": Source(errors, GROUPS - 1)})
    found = Valuation(
        history=np.tile(values, (len(rounds), 1)),  # It is taken once, and stands in every round.
        values=values,
        estimator="path integral",
        by_scorer=table[:, 1 + GROUPS :] if scorers else None,
        uncertainty=uncertainty,
        is_noise=bool(values.sum() <= _LEAST_GAIN * np.linalg.norm(errors.sum(axis=0))),
    )
    return RowResults(plan, record, found, uncertainty)


@dataclass(frozen=True)
class RowResults:
    plan: Plan
    record: RowValues
    found: Valuation
    uncertainty: Uncertainty

    def evidence(self) -> Evidence:
        values, sites = self.found.values, self.plan.sites
        rows = np.array([own.rows_train + own.rows_validation for own in sites.values()])
        # Rows earn unless they clearly get under half of what average rows do.
        earns = values + self.uncertainty.margins() >= max(0, values.sum()) * rows / rows.sum() / 2
        is_masked = self.plan.settings.get("secure_aggregation")
        return Evidence(
            flags=list(self._flags()),
            sound_labels=self._typical.keys() - self._differing(0.1) if self._typical else None,
            earning=set(compress(sites, earns)),
            overlapping={frozenset(overlap.sites) for overlap in self.record.overlaps},
            unchecked=["rows that two sites share"] if is_masked else [],
        )

    def add_results(self, results: dict[str, Any]) -> None:
        record, gain, missed = self.record, float(self.found.values.sum()), self.record.unexplained
        margin = float(self.uncertainty.margins(np.ones((1, len(self.plan.sites))))[0])
        inputs = record.inputs or self.plan.basis
        assert inputs
        results["valuation"] = {
            "gain": gain,
            "gain_low": gain - margin,
            "gain_high": gain + margin,
            "measurable": not self.found.is_noise,
            "adds_up": None if missed is None else missed <= MOST_UNEXPLAINED,
            "unit": "people" if self.plan.settings.get("person") else "rows",
            "folds": record.folds,
            "penalty": record.penalty,
            "inputs": inputs.linear,
            "random_features": inputs.features,
            "sites": {
                site: {
                    "counted": round(own.units * own.weight, 6),
                    "copies": own.copies,
                    "shared": round(own.units * (1 - own.weight), 6),
                    "calibration_slope": own.slope and own.slope[0],
                    "typical_slope": self._typical[site][0] if site in self._typical else None,
                }
                for site, own in record.sites.items()
            },
        }
        results["warnings"][:0] = [notice.model_dump() for notice in _cautions(results, record)]

    @cached_property
    def _typical(self) -> dict[str, tuple[float, float]]:
        return typical_slopes(self.record)

    def _differing(self, level: float) -> dict[str, float]:
        """The sites whose labels follow the shared model clearly less than others do, with their slope."""
        least, found = -ndtri(level / max(1, len(self._typical))), {}
        for site, (usual, error) in self._typical.items():
            own, own_error = self.record.sites[site].slope or (usual, 0)
            noise = least * math.hypot(error, own_error)
            if usual - own > max(_LEAST_DIFFERENCE * abs(usual), noise):
                found[site] = own
        return found

    def _flags(self) -> Iterator[Flag]:
        for site, own in sorted(self._differing(_LEVEL).items()):
            detail = (
                "It differs from the others: its labels follow the shared predictions with a calibration "
                f"slope of {own:.2f}, against {self._typical[site][0]:.2f} at a typical site. Some labels "
                "may be wrong, or its people or practice may really differ. This alone does not make it "
                "harmful."
            )
            yield site, "differs", detail
        for site, found in self.record.sites.items():
            rows = self.plan.sites[site].rows_train + self.plan.sites[site].rows_validation
            if found.copies > _NOTABLE_COPIES * rows:
                detail = (
                    f"{found.copies:,} of its {rows:,} rows repeat others more often than chance would have "
                    "it. They earn nothing, but still weigh in training and flatter the scores: remove them."
                )
                yield site, "copied-rows", detail
        for overlap in self.record.overlaps:
            detail = (
                f"About {overlap.rows:,.0f} rows are at both {{pair}}. They are paid for once, in equal "
                "parts for each, whoever had them first. They still weigh twice in training and flatter "
                "the scores: remove one copy."
            )
            yield from duplicates(self.plan, overlap.sites, detail)


def typical_slopes(record: RowValues) -> dict[str, tuple[float, float]]:
    """For each site, the others' median calibration slope, weighted by precision, and its error."""
    slopes = {site: own.slope for site, own in record.sites.items() if own.slope and own.slope[1]}
    sites = sorted(slopes, key=lambda site: (slopes[site], site))
    if len(sites) < 2:
        return {}
    values, errors = np.array([slopes[site] for site in sites]).T
    weights, places = errors**-2, np.arange(len(sites))
    reach = np.cumsum(weights)
    before, after = (np.append(0, np.cumsum(own)[:-1]) for own in (weights, weights[::-1]))
    half = (before + after[::-1]) / 2
    # The others' median lies before the site, or else past the site's own weight.
    later = np.maximum(reach.searchsorted(half + weights), places + 1).clip(max=len(sites) - 1)
    medians = values[np.where(before >= half, reach.searchsorted(half), later)].tolist()
    return {site: (medians[i], math.sqrt(math.pi / 4 / half[i])) for i, site in enumerate(sites)}


def _cautions(results: Data, record: RowValues) -> Iterator[Notice]:
    valuation = results["valuation"]
    if valuation["adds_up"] is False:
        yield Notice(
            kind="reports-disagree",
            detail=f"The sites' own aumann-shapley values miss their total by {record.unexplained:.1%}. "
            "At least one site misreported, so nothing can be paid on them.",
        )
    for site in record.corrected:
        detail = (
            f"Site {quoted(site)} misreported its aumann-shapley value. The one shown follows from the "
            "masked sums that it had sent before. Its interval is still by its own account."
        )
        yield Notice(kind="misreported-value", site=site, detail=detail)
    if record.inputs and (merged := [*record.inputs.merged, *record.inputs.rare_classes]):
        detail = (
            f"The aumann-shapley values do not see {listed(merged, 6)}: in some fold, fewer than --min-count "
            "people would stand behind the sums. Such a level or class counts as its column's commonest."
        )
        yield Notice(kind="unvalued-inputs", detail=detail, caution=not record.inputs.linear)
    rows = [own.units * own.weight for own in record.sites.values()]
    below = np.average([own.value < 0 for own in record.sites.values()], weights=rows)
    if record.folds == 1 and valuation["measurable"] and below > 0.5:
        yield Notice(
            kind="validation-decides",
            detail=f"Sites with {below:.0%} of the rows are valued below zero on the validation file. It "
            "may need more of some kind of row than the sites hold. Then further rows of the usual kind "
            "set the model back, though it could not do without them all. Check the file, and agree on a "
            "floor and a cap, before paying.",
        )
    trained = results["chance"]["loss"] - results["model"]["loss"] if results["classes"] else 0
    if trained > _NOTABLE_GAIN and valuation["gain"] < _LEAST_COVERED * trained:
        rates = "the sites' different base rates, which earn nothing, or in "
        yield Notice(
            kind="partly-valued",
            detail=f"The aumann-shapley values account for {max(0, valuation['gain']) / trained:.0%} of "
            f"what the model gains over guessing. The rest lies in {rates if record.folds > 1 else ''}"
            "patterns that the values' fixed inputs miss.",
        )


def is_clearly_negative(results: Data, site: str) -> bool:
    values = results.get("contributions", {}).get(AUMANN_SHAPLEY)
    return bool(values and values[site]["high"] < 0)


def slope_sentence(results: Data, site: str) -> str:
    """The evidence of a `differs` flag, in brief."""
    own = results["valuation"]["sites"][site]
    return (
        "Its labels follow the predictions less closely than others' do (calibration slope "
        f"{own['calibration_slope']:.2f}, against {own['typical_slope']:.2f})."
    )
