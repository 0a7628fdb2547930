"""Money as whole cents, so that sums are exact."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.options import by_site

Cents = int
Weights = Mapping[str, Fraction | int]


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


def split_entry(entry: str) -> tuple[str, str, str]:
    """
    >>> split_entry("Coverage: >=65 = 20")
    ('coverage', '>=65', '20')
    """
    name, _, percent = entry.rpartition("=") if "=" in entry else (entry, "", "")
    part, _, subject = name.partition(":")
    return part.strip().lower(), subject.strip(), percent.strip()


def site_amounts(flag: str, entries: Iterable[str], sites: Collection[str]) -> dict[str, Cents]:
    """An amount without a name stands for every site that is not named."""
    given = {site: to_cents(amount) for site, amount in by_site(entries)}
    require_sites(flag, filter(None, given), sites)
    amounts = {site: given.get(site, given.get(None)) for site in sites}
    return {site: cents for site, cents in amounts.items() if cents is not None}


def require_sites(flag: str, named: Iterable[str], sites: Collection[str]) -> None:
    for site in (site for site in named if site not in sites):
        raise InputError(f"{flag} names no site: {quoted(site)}. {suggestion(site, sites)}")
