"""Whether a regression can be fitted again without some sites, which takes each site's own sums."""

from dataclasses import replace

from fedmerit.contribution.budget import Budget
from fedmerit.contribution.measures import MEASURES
from fedmerit.core.errors import InputError, listed
from fedmerit.core.notices import Notice
from fedmerit.federation.server import Federation
from fedmerit.models.glm import Glm
from fedmerit.study.settings import Study
from fedmerit.training.newton.withholding import NO_OWN_SUMS, own_withheld


def with_own_sums(federation: Federation, study: Study, model: Glm, budget: Budget) -> Budget:
    """Without the default measures that cannot be had, and with a word on those that see fewer columns."""
    measures = [name for name in budget.measures if MEASURES[name].game == "retraining"]
    users = measures + (["--leave-site-out"] if study.evidence.leave_site_out else [])
    if federation.budget or not users:
        return budget
    if (withheld := own_withheld(federation, model)) is None:
        if study.contribution.measure or not measures or users != measures:
            raise InputError(f"{users[-1]} {NO_OWN_SUMS}. Leave out that site, or {users[-1]}.")
        detail = f"There is no {' or '.join(measures)}: fitting without a site {NO_OWN_SUMS}."
        return Budget(
            (), budget.estimator, {}, [], [Notice(kind="no-own-sums", detail=detail, caution=False)]
        )
    if not withheld:
        return budget
    detail = (
        f"For {' and '.join(users)}, the regression is fitted without "
        f"{listed(model.design.left_out(withheld), 6)}: "
        "at some site, fewer than --min-count people would stand behind its own sums. Such a level counts as "
        "its column's commonest. The delivered model has them all."
    )
    return replace(budget, limits=[Notice(kind="coarser-coalitions", detail=detail, caution=False)])
