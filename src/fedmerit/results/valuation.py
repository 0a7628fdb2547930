"""The `valuation` key of the results: what stands behind the Aumann-Shapley values."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedmerit.contribution.row_flags import typical_slopes
from fedmerit.contribution.valuation import Valuation
from fedmerit.core.errors import listed, quoted
from fedmerit.core.notices import Notice
from fedmerit.ledger.records import Plan
from fedmerit.ledger.valuation_records import MOST_UNEXPLAINED, RowValues

# The least part of the model's gain in log loss that the values must account for.
_LEAST_COVERED, _NOTABLE_GAIN = 0.4, 0.02


def add_valuation(results: dict[str, Any], plan: Plan, record: RowValues, found: Valuation) -> None:
    assert plan.basis and found.uncertainty
    gain, typical = float(found.values.sum()), typical_slopes(record)
    margin = float(found.uncertainty.margins(np.ones((1, len(plan.sites))))[0])
    results["valuation"] = {
        "gain": gain,
        "gain_low": gain - margin,
        "gain_high": gain + margin,
        "measurable": not found.is_noise,
        "adds_up": None if record.unexplained is None else record.unexplained <= MOST_UNEXPLAINED,
        "unit": "people" if plan.settings.get("person") else "rows",
        "folds": record.folds,
        "penalty": record.penalty,
        "inputs": (record.inputs or plan.basis).linear,
        "random_features": (record.inputs or plan.basis).features,
        "sites": {
            site: {
                "counted": round(own.units * own.weight, 6),
                "copies": own.copies,
                "shared": round(own.units * (1 - own.weight), 6),
                "calibration_slope": own.slope and own.slope[0],
                "typical_slope": typical[site][0] if site in typical else None,
            }
            for site, own in record.sites.items()
        },
    }
    results["warnings"][:0] = [notice.model_dump() for notice in _cautions(results, record)]


def _cautions(results: Mapping[str, Any], record: RowValues) -> Iterator[Notice]:
    valuation = results["valuation"]
    if valuation["adds_up"] is False:
        detail = (
            f"The sites' own aumann-shapley values miss their total by {record.unexplained:.1%}. At least "
            "one site misreported, so nothing can be paid on them."
        )
        yield Notice(kind="reports-disagree", detail=detail)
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
        detail = (
            f"Sites with {below:.0%} of the rows are valued below zero on the validation file. It may need "
            "more of some kind of row than the sites hold. Then further rows of the usual kind set the "
            "model back, though it could not do without them all. Check the file, and agree on a floor "
            "and a cap, before paying."
        )
        yield Notice(kind="validation-decides", detail=detail)
    if results["classes"]:
        trained = results["chance"]["loss"] - results["model"]["loss"]
        if trained > _NOTABLE_GAIN and valuation["gain"] < _LEAST_COVERED * trained:
            rates = "the sites' different base rates, which earn nothing, or in " * (
                record.folds > 1
            )
            detail = (
                f"The aumann-shapley values account for {max(0, valuation['gain']) / trained:.0%} of what "
                f"the model gains over guessing. The rest lies in {rates}patterns that the values' "
                "fixed inputs miss."
            )
            yield Notice(kind="partly-valued", detail=detail)
