"""Money as whole cents, so that sums are exact.

Reading the rules that a consortium adds to proportional sharing: a split, floors and caps.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.options import by_site

Cents = int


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
    return f"{'-' * (cents < 0)}{abs(cents) // 100}.{abs(cents) % 100:02}"


def exact(value: float) -> Fraction:
    """The number as it is printed, so that 0.1 and 0.2 are exactly one to two."""
    return Fraction(Decimal(repr(value)))


def apportion(total: Cents, weights: Mapping[str, Fraction]) -> dict[str, Cents]:
    """Share cents by largest remainder. A tie goes to the larger weight, and then to the first name.

    >>> apportion(100, {"b": Fraction(1), "a": Fraction(1), "c": Fraction(1)})
    {'b': 33, 'a': 34, 'c': 33}
    """
    scale = math.lcm(*(weight.denominator for weight in weights.values()))
    whole = {name: w.numerator * (scale // w.denominator) for name, w in weights.items()}
    everything = sum(whole.values())
    parts = {name: divmod(total * weight, everything) for name, weight in whole.items()}
    order = sorted(parts, key=lambda name: (-parts[name][1], -whole[name], name))
    topped_up = set(order[: total - sum(cents for cents, _ in parts.values())])
    return {name: cents + (name in topped_up) for name, (cents, _) in parts.items()}


def spread(total: Cents, weights: list[Fraction]) -> list[Cents]:
    """`apportion` over places in a list; a tie goes to the earliest."""
    return list(apportion(total, {f"{place:09}": w for place, w in enumerate(weights)}).values())


def share(total: Cents, weights: Mapping[str, Fraction]) -> dict[str, Cents]:
    """`apportion`, where sharing nothing needs no weight."""
    return apportion(total, weights) if total else dict.fromkeys(weights, 0)


def draw_down(pots: list[Cents], owed: Mapping[str, Cents]) -> list[dict[str, Cents]]:
    """Pay what is owed from pots that add up to it, so that both sums are exact.

    >>> draw_down([1, 3], {"a": 2, "b": 2})
    [{'a': 1, 'b': 0}, {'a': 1, 'b': 2}]
    """
    paid = []
    for pot in pots:
        paid.append(share(pot, {name: Fraction(cents) for name, cents in owed.items()}))
        owed = {name: cents - paid[-1][name] for name, cents in owed.items()}
    return paid


SPLIT_PARTS = ("base", "rows", "merit")
# Further parts. Each may name what it is about, as in coverage:Female=20.
DIMENSIONS = ("fairness", "coverage")
# The options that only `proportional` takes.
RULES = ("split", "costs_first", "floor", "cap")
_EXAMPLE = "such as base=10,rows=30,merit=60"


def read_split(entries: Iterable[str]) -> dict[str, Fraction]:
    """The percentage of each part. With no entry, all is merit.

    >>> [str(percent) for percent in read_split(["merit=87.5%", "base=12.5"]).values()]
    ['25/2', '0', '175/2']
    """
    given: dict[str, Fraction] = {}
    for entry in entries:
        part, subject, percent = split_entry(entry)
        if part not in DIMENSIONS and (subject or part not in SPLIT_PARTS):
            raise ValueError(
                f"{quoted(part + f':{subject}' * bool(subject))} is not base, rows or merit, nor fairness "
                f"or coverage. Write parts {_EXAMPLE}."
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
    return {part: given.get(part, Fraction(0)) for part in SPLIT_PARTS} | further


def split_entry(entry: str) -> tuple[str, str, str]:
    """
    >>> split_entry("Coverage: >=65 = 20")
    ('coverage', '>=65', '20')
    """
    name, _, percent = entry.rpartition("=") if "=" in entry else (entry, "", "")
    part, _, subject = name.partition(":")
    return part.strip().lower(), subject.strip(), percent.strip()


def subjects(entries: Iterable[str]) -> dict[str, str]:
    return {part: subject for part, subject, _ in map(split_entry, entries)}


def site_amounts(flag: str, entries: Iterable[str], sites: Collection[str]) -> dict[str, Cents]:
    """An amount without a name stands for every site that is not named."""
    given = {site: to_cents(amount) for site, amount in by_site(entries)}
    for site in (site for site in given if site is not None and site not in sites):
        raise InputError(f"{flag} names no site: {quoted(site)}. {suggestion(site, sites)}")
    return {
        site: given[site if site in given else None]
        for site in sites
        if {site, None} & given.keys()
    }
