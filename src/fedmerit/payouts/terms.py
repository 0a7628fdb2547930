"""The rule by which a study pays. Sites approve it, and the ledger stores it with each payment.

The register of schemes that pay money.

What the consortium agreed about money. The ledger stores it with each payment.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import date
from fractions import Fraction
from typing import Self

from fedmerit.core.frozen import Frozen
from fedmerit.core.options import by_site, flag
from fedmerit.core.registry import Method, Registry, Settings, read_settings, setting, setting_name
from fedmerit.payouts.claims import Award, Claims
from fedmerit.payouts.money import RULES, Cents, as_amount, read_split, to_cents

# Their entries are [SITE=]AMOUNT.
BY_SITE = ("cost", "floor", "cap")


class PaymentTerms(Frozen):
    """The fields are the study's options of the same names. `measure` is None for a CSV file.

    `revision` is that of the schemes' definitions, so that a stored payment can be recomputed.
    """

    reward: str
    pool: str | None = None
    budgets: tuple[str, ...] = ()
    periods: int | None = None
    cost: tuple[str, ...] = ()
    pay_anyway: tuple[str, ...] = ()
    set: tuple[str, ...] = ()
    measure: str | None = None
    split: tuple[str, ...] = ()
    costs_first: bool = False
    floor: tuple[str, ...] = ()
    cap: tuple[str, ...] = ()
    currency: str | None = None
    payment_date: str | None = None
    revision: int = 1

    def without(self, sites: Collection[str]) -> Self:
        """With no entry that names one of these sites."""
        kept = {name: entries_without(getattr(self, name), sites) for name in BY_SITE}
        kept["pay_anyway"] = tuple(site for site in self.pay_anyway if site not in sites)
        return self.model_copy(update=kept)


def entries_without(entries: tuple[str, ...], sites: Collection[str]) -> tuple[str, ...]:
    named = zip(entries, by_site(entries), strict=True)
    return tuple(entry for entry, (site, _) in named if site not in sites)


# These price future work, and so ignore the contributions.
OFFERS = ("contract", "rate")


@dataclass(frozen=True, kw_only=True)
class PayoutRule(Method):
    """
    Attributes:
        code: Its function or "module:name". It takes the claims, the pool in cents and its settings.
        settings_from: A function that derives its settings from the claims, the terms and the pool.
    """

    code: str | Callable[[Claims, Cents, Settings], Award] = ""
    settings_from: str = ""


_CONTRIB = "fedmerit.contrib.incentives"

# fmt: off
_BUILT_IN = {
    "proportional": PayoutRule(
        "Proportional sharing", "The pool is shared in proportion to the contributions.",
        "Zhou et al. 2021"),
    "flexible": PayoutRule(
        "Flexible budget",
        "Shares follow the contributions, and the budget is the smallest that covers every site's cost.",
        "Zhou et al. 2021"),
    "fli": PayoutRule(
        "Federated learning incentivizer",
        "Each period's budget follows contributions, costs, and what a site is still owed.",
        "Yu et al. 2020",
        {"omega": setting(
            None, "The money that a unit of contribution is worth. Default: a mean "
            "budget over the period's total.")},
        code=f"{_CONTRIB}:fli"),
    "contract": PayoutRule(
        "Contract menu",
        "An offer of effort and pay for each level of data quality, priced so that no site gains by "
        "claiming another level. With --cost, the settings below follow from the costs and the pool.",
        "Kang et al. 2019",
        {"cycles": setting(5, "Processor cycles for a sample.", gt=0),
         "samples": setting(20, "Samples in a local iteration.", gt=0),
         "capacitance": setting(2, "Scales the cost of energy.", gt=0),
         "satisfaction": setting(800, "What finishing early is worth to the payer.", gt=0),
         "link-cost": setting(20, "A site's cost of communication."),
         "link-time": setting(10, "The time that communication takes."),
         "deadline": setting(600, "The longest time for a round.", gt=0)},
        code=f"{_CONTRIB}:contract", settings_from=f"{_CONTRIB}:offer_settings"),
    "rate": PayoutRule(
        "Rate setting",
        "The payer posts one rate for local accuracy, and each site works as hard as pays best.",
        "Pandey et al. 2020",
        {"communication": setting(1, "A site's cost of one exchange. With costs, a tenth of their mean."),
         "nu": setting(0.5, "The weight of communication in a site's cost.", le=0.999),
         "worth": setting(
             None, "What a perfect model is worth to the payer. Default: ten pools.", gt=0),
         "gain": setting(
             3, "How fast the model's worth grows with the worst local accuracy.", gt=0)},
        code=f"{_CONTRIB}:rate", settings_from=f"{_CONTRIB}:offer_settings"),
}
# fmt: on
MONEY = Registry[PayoutRule]("payout_rules", _BUILT_IN)

# Of the schemes' definitions. A stored payment is recomputed with its own.
REVISION = 2


class Terms(PaymentTerms):
    def require_consistent(self) -> None:
        if self.budgets and self.pool is not None and to_cents(self.pool) != self.pool_cents:
            raise ValueError("--budgets must add up to --pool. Correct them, or leave --pool out.")
        if self.budgets and self.periods not in (None, len(self.budgets)):
            raise ValueError(
                "--budgets needs one amount for each of the --periods. Remove --periods."
            )
        if self.reward not in ("proportional", "fli") and (self.budgets or self.periods):
            raise ValueError(
                f"{self.reward} pays once. Remove --periods and --budgets, or use fli."
            )
        for name in ("cost", "floor", "cap"):
            if len(dict(by_site(entries := getattr(self, name)))) < len(entries):
                raise ValueError(f"{flag(name)} gives a site twice. Keep one.")
        for name in (name for name in RULES if getattr(self, name)):
            if self.reward != "proportional":
                raise ValueError(
                    f"{self.reward} sets each amount by its own rule. Remove {flag(name)}, or use "
                    "--reward proportional."
                )

    def dated(self) -> Self:
        today = date.today().isoformat()
        return self.model_copy(
            update={"payment_date": self.payment_date or today, "revision": REVISION}
        )

    @property
    def percents(self) -> dict[str, Fraction]:
        return read_split(self.split)

    @property
    def is_offer(self) -> bool:
        return self.reward in OFFERS

    @property
    def pool_cents(self) -> Cents | None:
        if self.budgets:
            return sum(map(to_cents, self.budgets))
        return None if self.pool is None else to_cents(self.pool)

    @property
    def pool_amount(self) -> str | None:
        return None if self.pool_cents is None else as_amount(self.pool_cents)

    @property
    def settings(self) -> Settings:
        return read_settings(self.set, {self.reward: MONEY[self.reward]})

    @property
    def given_settings(self) -> Settings:
        given = set(map(setting_name, self.set))
        return {name: value for name, value in self.settings.items() if name in given}
