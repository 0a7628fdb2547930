"""`--revises`: a run whose payment takes the place of another run's, for the same period."""

from collections.abc import Iterator
from decimal import Decimal

from fedmerit.core.errors import quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.text import Data, money
from fedmerit.models.training.records import Plan


class Revised(Frozen):
    """What a later payment must know of this one. `period` is the first digest of the period's first run."""

    period: str = ""
    number: int
    date: str | None
    currency: str | None
    payouts: dict[str, str]

    @classmethod
    def of(cls, payment: Data, period: str = "") -> "Revised":
        payouts = {site: own["amount"] for site, own in payment["sites"].items()}
        known = {key: payment[key] for key in ("number", "date", "currency")}
        return cls(period=period, payouts=payouts, **known)

    def amount(self, site: str) -> str:
        return self.payouts.get(site, "0.00")

    def due(self, payment: Data, site: str) -> Decimal | None:
        """Beyond this one's amount, and below zero if that was more. Two currencies have no difference."""
        if len({payment["currency"], self.currency} - {None}) > 1:
            return None
        return Decimal(payment["sites"][site]["amount"]) - Decimal(self.amount(site))

    def notes(self, payment: Data) -> Iterator[str]:
        for site in sorted(self.payouts.keys() - payment["sites"].keys()):
            if Decimal(amount := self.payouts[site]):
                yield (
                    f"Payment {self.number} gave {quoted(site)} {money(amount, self.currency)}. It has no "
                    "part in this run and gets no new statement, so tell it that this amount is withdrawn."
                )


def revised_in(plan: Plan) -> Revised | None:
    """The other run's payment that this run's first one revises."""
    return Revised.model_validate(plan.revised) if plan.revised else None
