"""Payouts as an analysis: refusing, before training, the terms that cannot be met."""

from collections.abc import Sequence
from typing import ClassVar

from fedmerit.analysis import Analysis
from fedmerit.core.errors import InputError
from fedmerit.core.options import Options, flag
from fedmerit.models.family import Setup
from fedmerit.models.training.records import Plan
from fedmerit.payouts.claims import require_sites
from fedmerit.payouts.payments import Payment
from fedmerit.payouts.run_claims import (
    period_rounds,
    require_measurable,
    require_planned,
    stated_costs,
)
from fedmerit.payouts.settings import RewardSettings, terms_of
from fedmerit.payouts.sharing import Limits
from fedmerit.payouts.terms import RULES, Terms

_ABOUT_MONEY = ("cost", "periods", "pay_anyway", *RULES, "currency", "payment_date")


def _require_payable(terms: Terms, options: Options, sites: Sequence[str]) -> None:
    if "none" in options.option("measure"):
        raise InputError("Payouts follow a measure. Remove --measure none.")
    terms.require_pool()
    require_measurable(terms, bool(options.option("sensitive")))
    costs = stated_costs(terms, sites)
    if not costs and (terms.costs_first or terms.reward in ("flexible", "rate")):
        needing_costs = "--costs-first" if terms.costs_first else terms.reward
        raise InputError(f"{needing_costs} needs the sites' costs. Give --cost.")
    costs_first = costs if terms.costs_first else {}
    Limits.of(terms, sites).require_feasible(sites, terms.pool_cents or 0, costs_first)
    require_sites("--pay-anyway", terms.pay_anyway, sites)
    period_rounds(terms, options.option("rounds"))


class PayoutAnalysis(Analysis):
    records = (Payment,)
    sections: ClassVar = {10: "fedmerit/payouts/section.html"}

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        options = setup.options
        if not options.topic(RewardSettings).pays:
            for name in filter(options.option, _ABOUT_MONEY):
                raise InputError(f"{flag(name)} is about money. Give --pool too, or remove it.")
            return plan
        terms = terms_of(options)
        _require_payable(terms, options, list(plan.sites))
        if not plan.measures:
            reason = "".join(f" {n.detail}" for n in plan.notices if n not in setup.notices)
            raise InputError(
                f"Payouts follow a measure, and this study has none.{reason} Use --measure volume."
            )
        is_open = not (setup.federation.totals or setup.federation.budget)
        require_planned(terms, plan.measures, is_open)
        return plan


PAYOUTS = PayoutAnalysis()
