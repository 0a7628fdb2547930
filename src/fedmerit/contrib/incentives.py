"""Payout rules that follow the sites' costs.

`fli` is the federated learning incentivizer (Yu et al. 2020, Algorithm 1).

`contract` is the menu of Kang et al. 2019, equations 3 to 11. A site of quality q needs ln(1/q) units
of local work. At processor frequency f, a unit takes `cycles * samples / f` and costs
`capacitance * cycles * samples * f**2`. The article's scale of iterations cancels out of both.

Under `rate` (Pandey et al. 2020) the payer leads with a rate, and sites answer with an accuracy.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from statistics import fmean

import numpy as np

from fedmerit.core.errors import InputError, listed
from fedmerit.core.registry import Settings, setting_name
from fedmerit.payouts.claims import (
    Award,
    Cents,
    Claims,
    apportion,
    as_amount,
    clipped,
    exact,
    share_out,
)
from fedmerit.payouts.terms import Terms

# The slowest site may take this many times as long as it does now.
_SLACK = 2
_COMMUNICATION = 0.1
_GRID, _REFINEMENTS = 201, 5
_OFFERS = "These are offers for future work, {}. They do not follow contributions."


def fli(claims: Claims, pool: Cents, settings: Settings) -> Award:
    sites, award, carried = list(claims.totals), Award([]), 0
    regret, spent, attended = (dict.fromkeys(sites, 0) for _ in range(3))
    waiting = dict.fromkeys(sites, Fraction(0))
    for period in claims.periods:
        values = clipped(period.contributions)
        # Scaling over all periods would let a site's rise in one devalue its work in the others.
        scaled = Fraction(pool, len(claims.periods)) / (sum(values.values()) or 1)
        omega = 100 * exact(settings["omega"]) if "omega" in settings else scaled
        costs = {site: period.costs.get(site, 0) for site in sites}
        # While a site is owed anything, its wait grows by its average past cost.
        growth = {s: Fraction(spent[s], attended[s]) if regret[s] else Fraction(0) for s in sites}
        weights = {
            s: omega * values.get(s, 0) + regret[s] + costs[s] + waiting[s] + growth[s]
            for s in sites
        }
        carried += period.budget or 0
        paid = apportion(carried, weights) if any(weights.values()) else {}
        carried -= sum(paid.values())
        for site in sites:
            regret[site] = max(regret[site] + costs[site] - paid.get(site, 0), 0)
            waiting[site] = max(waiting[site] + growth[site] - paid.get(site, 0), Fraction(0))
            spent[site] += costs[site]
            attended[site] += site in period.contributions
        award.payments.append(paid)
    if carried:
        award.payments[-1] = share_out(carried, claims.totals)
        award.notes.append(
            f"No site had a claim on the last {as_amount(carried)}, so it followed the total contributions."
        )
    award.by_site = {
        site: {"regret": as_amount(regret[site]), "waiting": as_amount(round(waiting[site]))}
        for site in sites
    }
    return award


def offer_settings(claims: Claims, terms: Terms, pool: Cents | None) -> Settings:
    """Those of `contract` or `rate` in the study's own units, from its costs. `--set` overrides them.

    "efforts" is then each site's cost of reaching a common accuracy.
    """
    if not (claims.has_costs and claims.totals and pool):
        return terms.settings
    if free := [site for site, cost in claims.costs.items() if not cost]:
        raise InputError(f"{terms.reward} needs a cost above zero for {listed(free)}. Give --cost.")
    efforts = _efforts(claims)
    typical = fmean(efforts.values())
    own = {"communication": _COMMUNICATION * typical}
    if terms.reward == "contract":
        own = {"cycles": 1, "samples": 1, "link-cost": 0.0, "link-time": 0.0}
        own |= {
            "capacitance": typical,
            "satisfaction": pool / 100 / len(efforts),
            "deadline": _SLACK * max(efforts.values()) / typical,
        }
    given = {name: terms.settings[name] for name in map(setting_name, terms.set)}
    return {**terms.settings, **own, **given, "efforts": efforts}


def _efforts(claims: Claims) -> dict[str, float]:
    """Data of quality q needs ln(1/q) iterations (Kang et al. 2019). A stated cost is for the mean."""
    qualities = {site: claims.quality.get(site, 0) for site in claims.totals}
    is_known = all(0 < quality < 1 for quality in qualities.values())
    work = {site: -math.log(quality) if is_known else 1 for site, quality in qualities.items()}
    mean = fmean(work.values())
    return {site: cost / 100 * work[site] / mean for site, cost in claims.costs.items()}


def contract(claims: Claims, pool: Cents, settings: Settings) -> Award:
    if unknown := [site for site in claims.totals if not 0 < claims.quality.get(site, 0) < 1]:
        raise InputError(
            f"contract needs a quality strictly between 0 and 1 for {listed(unknown)}: a site's AUROC, "
            "accuracy or R squared alone, or a file's quality column. Give that, or choose another --reward."
        )
    sites = list(claims.totals)
    types = np.array([claims.quality[site] for site in sites])
    if efforts := settings.get("efforts"):
        # A dear site is one that needs more work. The mean site needs one unit, at a frequency of one.
        types = np.exp(-np.array([efforts[site] for site in sites]) / np.mean([*efforts.values()]))
    qualities, kinds, counts = np.unique(types, return_inverse=True, return_counts=True)
    frequencies, rewards, costs = menu(qualities, counts, pool / 100, settings)
    kind_of = dict(zip(sites, kinds, strict=True))
    owed = {site: exact(round(float(rewards[kind]), 6)) for site, kind in kind_of.items()}
    # Rounding down to the cent must not leave the lowest type, which has no surplus, at a loss.
    total = min(pool, sum(math.ceil(100 * amount) for amount in owed.values()))
    basis = "in the article's units: --cost puts them in yours"
    return Award(
        [apportion(total, owed)],
        costs={site: math.floor(100 * costs[kind]) for site, kind in kind_of.items()},
        by_site={
            site: {"quality": claims.quality[site], "frequency": float(f"{frequencies[kind]:.6g}")}
            for site, kind in kind_of.items()
        },
        notes=[_OFFERS.format("from the sites' qualities and stated costs" if efforts else basis)],
    )


def menu(
    qualities: np.ndarray, counts: np.ndarray, budget: float, settings: Settings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The frequency, reward and cost of each type, for ascending qualities."""
    work, load = -np.log(qualities), settings["cycles"] * settings["samples"]
    energy, time = settings["capacitance"] * load, settings["deadline"] - settings["link-time"]
    if time <= 0:
        raise InputError("--set deadline must exceed link-time. Raise it.")
    slowest = work * load / time
    # A type's effort also costs the rent that keeps every better type from imitating it.
    better = counts.sum() - counts.cumsum()
    prices = energy * (counts * work - np.diff(work, append=0) * better)

    def bill(frequencies: np.ndarray) -> float:
        return float(counts.sum() * settings["link-cost"] + prices @ frequencies**2)

    def best(markup: float) -> np.ndarray:
        return _ascending_optimum(counts * settings["satisfaction"], slowest, markup * prices)

    if budget <= (least := bill(np.full(len(work), slowest[0]))):
        raise InputError(
            f"No menu meets the deadline for under {as_amount(math.floor(100 * least) + 1)}. "
            "Raise --pool, or change the contract's --set values."
        )
    frequencies = best(1)
    if bill(frequencies) > budget:
        frequencies = best(math.exp(_bisect(lambda x: bill(best(math.exp(x))) > budget, 0, 60)))
    efforts = energy * frequencies**2
    rewards = settings["link-cost"] + np.cumsum(work * np.diff(efforts, prepend=0))
    return frequencies, rewards, settings["link-cost"] + work * efforts


def _ascending_optimum(worth: np.ndarray, slowest: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """Maximise the sum of worth * ln(1 - slowest/f) - price * f**2, pooling types that fall out of order."""

    def shared(part: slice) -> float:
        weights, floors, price = worth[part], slowest[part], prices[part].sum()
        # The first type of a block is its slowest.
        ceiling = floors[0] + np.cbrt(weights @ floors / price)
        return _bisect(
            lambda f: weights @ (floors / (f - floors).clip(1e-300)) > 2 * price * f**2,
            floors[0],
            ceiling,
        )

    blocks: list[tuple[int, float]] = []
    for end in range(1, len(worth) + 1):
        start, frequency = end - 1, shared(slice(end - 1, end))
        while blocks and blocks[-1][1] > frequency:
            start = blocks.pop()[0]
            frequency = shared(slice(start, end))
        blocks.append((start, frequency))
    starts, frequencies = zip(*blocks, strict=True)
    return np.repeat(frequencies, np.diff([*starts, len(worth)]))


def _bisect(is_too_low: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(48):
        middle = (low + high) / 2
        low, high = (middle, high) if is_too_low(middle) else (low, middle)
    return high


def rate(claims: Claims, pool: Cents, settings: Settings) -> Award:
    costs = claims.costs
    if free := [site for site, cost in costs.items() if not cost]:
        raise InputError(
            f"rate needs each site's cost of computing, and {listed(free)} has none. Give "
            "--cost, or a cost column."
        )
    efforts = settings.get("efforts", {})
    computing = np.array([efforts.get(site, cost / 100) for site, cost in costs.items()])
    posted = best_rate(computing, pool / 100, settings)
    errors = local_errors(np.array(posted), computing, settings)
    error_of = dict(zip(costs, errors.tolist(), strict=True))
    owed = {site: exact(round(posted * (1 - error), 6)) for site, error in error_of.items()}
    total = min(pool, round(100 * sum(owed.values())))
    nu = settings["nu"]
    spent = (1 + errors) * (nu * settings["communication"] - (1 - nu) * computing * np.log(errors))
    notes = [_OFFERS.format("from the sites' stated costs")]
    if not total:
        notes.append("No rate within the pool gets work from every site that is worth its price.")
    return Award(
        [apportion(total, owed)],
        costs={site: round(100 * cost) for site, cost in zip(costs, spent.tolist(), strict=True)},
        figures={"rate": as_amount(round(100 * posted))},
        by_site={site: {"local_error": round(error, 6)} for site, error in error_of.items()},
        notes=notes,
    )


def local_errors(rates: np.ndarray, computing: np.ndarray, settings: Settings) -> np.ndarray:
    """Each site's best relative error, `[..., sites]`: the root of 1/x + ln x = level, or else 1."""
    from scipy.optimize import newton

    nu = settings["nu"]
    level = (rates[..., None] + nu * settings["communication"]) / ((1 - nu) * computing) - 1
    works = level > 1 + 1e-9
    level = np.where(works, level, 2)
    # In y = ln(1/x) the equation is convex, and stays finite for any level.
    start = np.log(2 * level)
    logs = newton(
        lambda y: np.log(level + y) - y, start, lambda y: 1 / (level + y) - 1, maxiter=200
    )
    return np.where(works, np.exp(-logs), 1)


def best_rate(computing: np.ndarray, budget: float, settings: Settings) -> float:
    worth = settings.get("worth", 10 * budget)
    # Beyond this rate, the cheapest site alone would be owed more than the budget.
    low, high = 0.0, 2 * budget + 4 * float(computing.min())
    for _ in range(_REFINEMENTS):
        rates = np.linspace(low, high, _GRID)
        errors = local_errors(rates, computing, settings)
        bills = rates * (1 - errors).sum(axis=1)
        gains = worth * (1 - 10 ** (-settings["gain"] * (1 - errors.max(axis=1))))
        best = int(np.where(bills <= budget, gains - bills, -math.inf).argmax())
        low, high = rates[max(best - 1, 0)], rates[min(best + 1, _GRID - 1)]
    return float(rates[best])
