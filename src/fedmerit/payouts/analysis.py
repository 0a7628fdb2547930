"""Payouts as an analysis: refusing terms that cannot be met, and a payment's files."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fedmerit.analysis import Analysis
from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.options import Options, flag
from fedmerit.models.family import Setup
from fedmerit.models.training.records import Plan
from fedmerit.payouts import payments
from fedmerit.payouts.limits import Limits
from fedmerit.payouts.money import RULES
from fedmerit.payouts.payments import STATEMENTS, WORKBOOK, Payment, payouts_csv, payouts_xlsx
from fedmerit.payouts.run_claims import (
    period_rounds,
    require_measurable,
    require_planned,
    stated_costs,
)
from fedmerit.payouts.settings import RewardSettings, terms_of
from fedmerit.payouts.statements import statements

_ABOUT_MONEY = ("cost", "periods", "pay_anyway", *RULES, "currency", "payment_date")


def _require_payable(options: Options, sites: Sequence[str]) -> None:
    if not options.topic(RewardSettings).pays:
        for name in (name for name in _ABOUT_MONEY if options.option(name)):
            raise InputError(f"{flag(name)} is about money. Give --pool too, or remove it.")
        return
    terms = terms_of(options)
    if "none" in options.option("measure"):
        raise InputError("Payouts follow a measure. Remove --measure none.")
    if terms.pool_cents is None and terms.reward != "flexible":
        raise InputError(
            f"{terms.reward} needs the amount to share. Give --pool, such as --pool 10000.00."
        )
    require_measurable(terms, bool(options.option("sensitive")))
    costs = stated_costs(terms, sites)
    if not costs and (terms.costs_first or terms.reward in ("flexible", "rate")):
        needing_costs = "--costs-first" if terms.costs_first else terms.reward
        raise InputError(f"{needing_costs} needs the sites' costs. Give --cost.")
    Limits.of(terms, sites).require_feasible(
        sites, terms.pool_cents or 0, costs if terms.costs_first else {}
    )
    for site in (site for site in terms.pay_anyway if site not in sites):
        raise InputError(f"--pay-anyway names no site: {quoted(site)}. {suggestion(site, sites)}")
    period_rounds(terms, options.option("rounds"))


def payment_files(results: Mapping[str, Any], digest: str) -> dict[str, bytes]:
    """The seal covers the statements, so they carry the digest of the payment's own entry."""
    pages = {f"{STATEMENTS}/{name}": page for name, page in statements(results, digest).items()}
    return {payments.PAYOUTS: payouts_csv(results), WORKBOOK: payouts_xlsx(results), **pages}


class PayoutAnalysis(Analysis):
    records = (Payment,)
    sections: ClassVar = {10: "fedmerit/payouts/section.html"}

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        options = setup.options
        _require_payable(options, list(plan.sites))
        if not options.topic(RewardSettings).pays:
            return plan
        if not plan.measures:
            reason = "".join(f" {n.detail}" for n in plan.notices if n not in setup.notices)
            raise InputError(
                f"Payouts follow a measure, and this study has none.{reason} Use --measure volume."
            )
        is_open = not (setup.federation.totals or setup.federation.budget)
        require_planned(terms_of(options), plan.measures, is_open)
        return plan


PAYOUTS = PayoutAnalysis()
