"""What a payout rule is given, and what it gives back. Money is whole cents, so that sums are exact."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from typing import TypeVar

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.options import by_site

Cents = int
Weights = Mapping[str, Fraction | int]
Value = TypeVar("Value")


def to_cents(amount: str) -> Cents:
    """
    >>> to_cents("10000"), to_cents("0.1"), to_cents("2.500000"), to_cents("50,000.00")
    (1000000, 10, 250, 5000000)
    """
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+\.\d\d", amount.strip()):
        amount = amount.replace(",", "")
    # Exactly three decimals might be a thousands mark.
    if not re.fullmatch(r"\d{1,15}(\.\d{1,2}|\.\d\d0{2,})?", amount.strip(), re.ASCII):
        raise ValueError(
            f"{quoted(amount)} is not an amount. Write digits, with a point and at most two "
            "decimals, such as 10000.00."
        )
    return int(Decimal(amount) * 100)


def as_amount(cents: Cents) -> str:
    """
    >>> as_amount(123456), as_amount(-5)
    ('1234.56', '-0.05')
    """
    return f"{'-' if cents < 0 else ''}{abs(cents) // 100}.{abs(cents) % 100:02}"


def exact(value: float) -> Fraction:
    """The number as it is printed, so that 0.1 and 0.2 are exactly one to two."""
    return Fraction(Decimal(repr(value)))


def apportion(total: Cents, weights: Weights) -> dict[str, Cents]:
    """Share cents by largest remainder. A tie goes to the larger weight, and then to the first name.

    >>> apportion(100, {"b": 1, "a": 1, "c": 1})
    {'b': 33, 'a': 34, 'c': 33}
    """
    if not total:
        return dict.fromkeys(weights, 0)
    scale = math.lcm(*(weight.denominator for weight in weights.values()))
    whole = {name: w.numerator * (scale // w.denominator) for name, w in weights.items()}
    everything = sum(whole.values())
    parts = {name: divmod(total * weight, everything) for name, weight in whole.items()}
    order = sorted(parts, key=lambda name: (-parts[name][1], -whole[name], name))
    topped_up = set(order[: total - sum(cents for cents, _ in parts.values())])
    return {name: cents + (name in topped_up) for name, (cents, _) in parts.items()}


def spread(total: Cents, weights: Iterable[int]) -> list[Cents]:
    """`apportion` over places in a list; a tie goes to the earliest."""
    return list(apportion(total, {f"{place:09}": w for place, w in enumerate(weights)}).values())


def draw_down(pots: list[Cents], owed: Mapping[str, Cents]) -> list[dict[str, Cents]]:
    """Pay what is owed from pots that add up to it, so that both sums are exact.

    >>> draw_down([1, 3], {"a": 2, "b": 2})
    [{'a': 1, 'b': 0}, {'a': 1, 'b': 2}]
    """
    paid = []
    for pot in pots:
        paid.append(apportion(pot, owed))
        owed = {name: cents - paid[-1][name] for name, cents in owed.items()}
    return paid


def site_amounts(flag: str, entries: Iterable[str], sites: Collection[str]) -> dict[str, Cents]:
    """An amount without a name stands for every site that is not named."""
    given = {site: to_cents(amount) for site, amount in by_site(entries)}
    require_sites(flag, filter(None, given), sites)
    amounts = {site: given.get(site, given.get(None)) for site in sites}
    return {site: cents for site, cents in amounts.items() if cents is not None}


def require_sites(flag: str, named: Iterable[str], sites: Collection[str]) -> None:
    for site in (site for site in named if site not in sites):
        raise InputError(f"{flag} names no site: {quoted(site)}. {suggestion(site, sites)}")


@dataclass(frozen=True)
class Period:
    """`contributions` lists the sites that were present, and `presence` for what share of it.

    `rows` are already weighed by presence.
    """

    name: str
    contributions: Mapping[str, Fraction]
    costs: Mapping[str, Cents]
    presence: Mapping[str, Fraction]
    rows: Mapping[str, Fraction]
    budget: Cents | None = None

    def renamed(self, names: Mapping[str, str]) -> "Period":
        return Period(
            self.name,
            renamed(self.contributions, names),
            renamed(self.costs, names),
            renamed(self.presence, names),
            renamed(self.rows, names),
            self.budget,
        )


@dataclass(frozen=True)
class Claims:
    """
    Attributes:
        totals: What each site's merit is paid on, over the whole time.
        measured: Every site's contribution as it was measured, even if it cannot be paid.
        periods: At least one. Only `fli`, or budgets by period, look at them one by one.
        quality: Each site's score alone, between 0 and 1, where known.
        flagged: The free riders, or None if nothing could look for them.
        planted: The free riders of a what-if run.
        share_ranges: The 95% interval of each site's share, where known.
        value_ranges: That of its measured contribution.
        second_opinion: The name of another measure, and each site's value and margin by it.
        rows: Each site's rows, weighed by its presence; empty if they are not known.
        presence: The share of the time for which a site was there, if not all of it.
        owners: The owner of each site that has one.
        prorated: Whether `totals` are weighed by presence, since the measure takes no account of it.
        by_rows: Whether the measure found only noise, so that `totals` are shares of the rows.
        dimensions: For each further part of the split, what each site brings to it.
    """

    totals: Mapping[str, Fraction]
    measured: Mapping[str, Fraction]
    periods: tuple[Period, ...]
    quality: Mapping[str, float] = field(default_factory=dict)
    flagged: frozenset[str] | None = None
    planted: frozenset[str] = frozenset()
    share_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    value_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    second_opinion: tuple[str, Mapping[str, tuple[float, float]]] | None = None
    rows: Mapping[str, Fraction] = field(default_factory=dict)
    presence: Mapping[str, Fraction] = field(default_factory=dict)
    owners: Mapping[str, str] = field(default_factory=dict)
    prorated: bool = False
    by_rows: bool = False
    dimensions: Mapping[str, Mapping[str, Fraction]] = field(default_factory=dict)

    def present(self, site: str) -> Fraction:
        return self.presence.get(site, Fraction(1))

    def merit_scale(self, site: str) -> Fraction:
        return self.present(site) if self.prorated else Fraction(1)

    @property
    def costs(self) -> dict[str, Cents]:
        return {site: sum(p.costs.get(site, 0) for p in self.periods) for site in self.totals}

    @property
    def has_costs(self) -> bool:
        return any(period.costs for period in self.periods)

    @property
    def absent(self) -> list[str]:
        return [s for s in self.totals if all(s not in p.contributions for p in self.periods)]

    def without(self, sites: Collection[str]) -> "Claims":
        kept = {site: site for site in self.totals if site not in sites}
        periods = tuple(period.renamed(kept) for period in self.periods)
        return replace(self, totals=renamed(self.totals, kept), periods=periods)


@dataclass
class Award:
    """
    Attributes:
        payments: The cents of each site, in each period or else in one.
        costs: The scheme's own model of each site's cost, if it has one.
        figures: The scheme's own results, overall and by site.
        notes: The special rules that came into play.
        parts: What each site's total is made of, under proportional sharing.
        limited: The sites that are at their "floor" or their "cap".
    """

    payments: list[dict[str, Cents]]
    costs: Mapping[str, Cents] | None = None
    figures: dict[str, float | str] = field(default_factory=dict)
    by_site: dict[str, dict[str, float | str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    parts: dict[str, dict[str, Cents]] = field(default_factory=dict)
    limited: dict[str, str] = field(default_factory=dict)

    def total(self, site: str) -> Cents:
        return sum(payment.get(site, 0) for payment in self.payments)

    @property
    def paid(self) -> Cents:
        return sum(sum(payment.values()) for payment in self.payments)


def renamed(values: Mapping[str, Value], names: Mapping[str, str]) -> dict[str, Value]:
    """Only those of the sites in `names`, in that order."""
    return {new: values[site] for site, new in names.items() if site in values}


def clipped(contributions: Mapping[str, Fraction]) -> dict[str, Fraction]:
    return {site: max(value, Fraction(0)) for site, value in contributions.items()}


def share_out(total: Cents, weights: Mapping[str, Fraction]) -> dict[str, Cents]:
    """In proportion to the positive weights or, if there is none, equally."""
    positive = clipped(weights)
    return apportion(total, positive if any(positive.values()) else dict.fromkeys(weights, 1))
