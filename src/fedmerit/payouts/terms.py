"""The rules that share money, and the terms on which a consortium pays by one."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import date
from fractions import Fraction
from typing import Any, Self

from pydantic import model_serializer, model_validator

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import by_site, flag
from fedmerit.core.registry import Method, Registry, Settings, read_settings, setting
from fedmerit.payouts.claims import Award, Cents, Claims, as_amount, to_cents

# Their entries are [SITE=]AMOUNT.
BY_SITE = ("cost", "floor", "cap")
# The options that only `proportional` takes.
RULES = ("split", "costs_first", "floor", "cap")
# What a statement calls the study and the period.
NAMES = ("title", "period_name")
LONGEST_TITLE = 120
# These price future work, and so ignore the contributions.
OFFERS = ("contract", "rate")
_PARTS = ("base", "rows", "merit")
# Further parts of a split. Each may name what it is about, as in coverage:Female=20.
DIMENSIONS = ("fairness", "coverage")
_EXAMPLE = "such as base=10,rows=30,merit=60"
_CONTRIB = "fedmerit.contrib.incentives"


@dataclass(frozen=True, kw_only=True)
class PayoutRule(Method):
    """Registered in `MONEY`, or as an entry point of `fedmerit.payout_rules`.

    Attributes:
        code: Its function or "module:name". It takes the claims, the pool in cents and its settings.
        settings_from: A function that derives its settings from the claims, the terms and the pool.
    """

    code: str | Callable[[Claims, Cents, Settings], Award] = ""
    settings_from: str = ""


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


class Terms(Frozen):
    """Sites approve these, and the ledger stores them with each payment.

    The fields are the study's options of the same names. `measure` is None for a table, and `since` is
    only the folder's name.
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
    since: str | None = None
    title: str | None = None
    period_name: str | None = None
    # Stored terms may hold a `revision`. It means nothing, but the digests that sites signed cover a 2.
    _signed_revision: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, given: Any, read: Callable[[Any], Self]) -> Self:
        if not isinstance(given, dict):
            return read(given)
        terms = read({name: value for name, value in given.items() if name != "revision"})
        terms._signed_revision = given.get("revision") == 2
        return terms

    @model_serializer(mode="wrap")
    def _written(self, write: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        # Nor do the digests of terms without names cover those keys.
        found = {key: own for key, own in write(self).items() if own or key not in NAMES}
        return found | ({"revision": 2} if self._signed_revision else {})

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
        for name in BY_SITE:
            if len(dict(by_site(entries := getattr(self, name)))) < len(entries):
                raise ValueError(f"{flag(name)} gives a site twice. Keep one.")
        for name in (name for name in RULES if getattr(self, name)):
            if self.reward != "proportional":
                raise ValueError(
                    f"{self.reward} sets each amount by its own rule. Remove {flag(name)}, or use "
                    "--reward proportional."
                )

    def require_pool(self) -> None:
        if self.pool_cents is None and self.reward != "flexible":
            raise InputError(
                f"{self.reward} needs the amount to share. Give --pool, such as --pool 10000.00."
            )

    def dated(self) -> Self:
        day = self.payment_date or date.today().isoformat()
        return self.model_copy(update={"payment_date": day})

    def without(self, sites: Collection[str]) -> Self:
        """With no entry that names one of these sites."""
        kept = {name: entries_without(getattr(self, name), sites) for name in BY_SITE}
        kept["pay_anyway"] = tuple(site for site in self.pay_anyway if site not in sites)
        return self.model_copy(update=kept)

    @property
    def follows_merit(self) -> bool:
        return bool(self.percents["merit"]) and not self.is_offer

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


def entries_without(entries: tuple[str, ...], sites: Collection[str]) -> tuple[str, ...]:
    named = zip(entries, by_site(entries), strict=True)
    return tuple(entry for entry, (site, _) in named if site not in sites)


def read_split(entries: Iterable[str]) -> dict[str, Fraction]:
    """The percentage of each part. With no entry, all is merit.

    >>> [str(percent) for percent in read_split(["merit=87.5%", "base=12.5"]).values()]
    ['25/2', '0', '175/2']
    """
    given: dict[str, Fraction] = {}
    for entry in entries:
        part, subject, percent = split_entry(entry)
        if part not in DIMENSIONS and (subject or part not in _PARTS):
            raise ValueError(
                f"{quoted(f'{part}:{subject}' if subject else part)} is not base, rows or merit, nor "
                f"fairness or coverage. Write parts {_EXAMPLE}."
            )
        if not re.fullmatch(r"\d{1,3}(\.\d{1,4})? ?%?", percent, re.ASCII):
            raise ValueError(f"{quoted(entry)} gives no percentage. Write parts {_EXAMPLE}.")
        if part in given:
            raise ValueError(f"{part} is given twice. Keep one.")
        given[part] = Fraction(percent.rstrip(" %"))
    if given and (total := sum(given.values())) != 100:
        raise ValueError(
            f"the parts add up to {float(total):.10g}, not 100. Write percentages, {_EXAMPLE}."
        )
    given = given or {"merit": Fraction(100)}
    further = {part: given[part] for part in DIMENSIONS if given.get(part)}
    return {part: given.get(part, Fraction(0)) for part in _PARTS} | further


def subjects(entries: Iterable[str]) -> dict[str, str]:
    return {part: subject for part, subject, _ in map(split_entry, entries)}


def split_entry(entry: str) -> tuple[str, str, str]:
    """
    >>> split_entry("Coverage: >=65 = 20")
    ('coverage', '>=65', '20')
    """
    name, _, percent = entry.rpartition("=") if "=" in entry else (entry, "", "")
    part, _, subject = name.partition(":")
    return part.strip().lower(), subject.strip(), percent.strip()
