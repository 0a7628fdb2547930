"""The columns that the fits beside the reported one must leave out."""

import numpy as np

from fedmerit.core.errors import InputError
from fedmerit.federation.census import Census, own_columns
from fedmerit.federation.server import Federation
from fedmerit.models.glm import Glm
from fedmerit.queries.census import Summed
from fedmerit.training.newton.solver import Withheld

NO_OWN_SUMS = (
    "needs each site's own sums, and some site has fewer than --min-count people of one class, or "
    "in all"
)


def census_of(federation: Federation, model: Glm, rows: str, least: int | None = None) -> Census:
    within_site = not model.has_intercept or bool(model.design.sites)
    parts = {"training": 1, "both": 2, "folds": model.fits - 1}[rows]
    summed = Summed.model_validate({"rows": rows, "within_site": within_site})
    return Census(
        federation,
        summed,
        parts,
        model.design.width,
        len(model.design.schema.target.classes),
        least,
    )


def own_withheld(federation: Federation, model: Glm) -> tuple[int, ...] | None:
    """None if some site can give no sums of its own."""
    if federation.rule.is_off:
        return ()
    found = own_columns(federation, Summed(rows="folds"), model.design.width)
    return None if found is None else tuple(np.flatnonzero(found).tolist())


def withheld_columns(federation: Federation, model: Glm, has_coalitions: bool) -> Withheld:
    if federation.budget:
        return Withheld()
    own = own_withheld(federation, model) if has_coalitions else None
    if has_coalitions and own is None:
        raise InputError(f"Fitting without some sites {NO_OWN_SUMS}. Start again without that.")
    if model.fits == 1 or own == () or federation.rule.is_off:
        return Withheld(own=own)
    folds = census_of(federation, model, "folds").withheld(model.design)[0]
    return Withheld(tuple(np.flatnonzero(folds).tolist()), own)
