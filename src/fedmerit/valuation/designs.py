"""Which coalitions a game evaluates, and the estimators that turn their scores into values.

A coalition is a row of booleans, one a player. Estimators know nothing of learning. Each is linear:
it maps `[K, N]` coalitions to `[N, K]` weights, and the players' values are those weights times the
coalitions' values. So one set of weights gives the values by each site's validation rows, their
mean, and their errors.

With N players, the least budgets that give an interval are 4N + 9 for `regression`, 9N - 15 for
`permutation`, 8N - 7 for `gtg`, and 2N + 1 but at least 17 for `group-testing`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedmerit.core.randomness import stream
from fedmerit.models.training.records import Design, GameName, as_text
from fedmerit.valuation.measures import MEASURES

# The independent draws of a sample, each as the rows of the coalitions that it touched.
Draws = Sequence[Sequence[int]]
SAMPLED = ("banzhaf-sampled", "regression", "permutation", "gtg", "group-testing")
# With fewer independent draws than this, an interval would be a guess.
_FEWEST_DRAWS = 8
_JACKKNIFE_GROUPS = 24


def every_coalition(players: int) -> np.ndarray:
    return (np.arange(2**players)[:, None] >> np.arange(players) & 1).astype(bool)


def smallest_budget(estimator: str, players: int) -> int:
    """The fewest non-empty coalitions with which an estimator gives a value and an interval."""
    if estimator == "permutation":
        return _FEWEST_DRAWS * (players - 2) + players + 1
    if estimator == "gtg":
        return _FEWEST_DRAWS * (players - 1) + 1
    if estimator == "group-testing":
        return 2 * max(players, _FEWEST_DRAWS) + 1
    if estimator == "exact":
        return 2**players - 1
    # Too few pairs leave most sizes unseen, an error that the jackknife cannot see.
    return min(2**players - 1, 2 * players + 1 + 2 * max(_FEWEST_DRAWS, players + 4))


def _required(estimator: str, players: int) -> np.ndarray:
    """The coalitions that an estimator always needs, besides no one and everyone."""
    alone = np.eye(players, dtype=bool)
    if estimator in ("exact", "banzhaf-exact"):
        return every_coalition(players)
    if estimator in ("regression", "banzhaf-sampled"):
        return np.concatenate([alone, ~alone])
    if estimator in ("individual", "permutation"):
        return alone
    return ~alone if estimator == "leave-one-out" else alone[:0]


def _draw(name: str, players: int, budget: int, random: np.random.Generator) -> list[np.ndarray]:
    """An estimator's independent draws, each a few coalitions."""
    pairs = (budget - 2 * players - 1) // 2
    if name == "regression":
        return [np.array([mask, ~mask]) for mask in _sample_pairs(players, pairs, random)]
    if name == "banzhaf-sampled":
        tosses = (random.random(players) < 0.5 for _ in itertools.count())
        inner = (mask for mask in tosses if 1 < mask.sum() < players - 1)
        return [np.array([mask, ~mask]) for mask in itertools.islice(inner, pairs)]
    if name == "permutation":
        orders = (budget - players - 1) // (players - 2)
        return [chain(random.permutation(players)) for _ in range(orders)]
    if name == "group-testing":
        sizes = np.arange(1, players)
        odds = 1 / sizes + 1 / (players - sizes)
        drawn = random.choice(sizes, budget - 1, p=odds / odds.sum())
        return [(random.permutation(players) < size)[None] for size in drawn]
    return []


def chain(order: np.ndarray) -> np.ndarray:
    """The coalitions from no one to everyone, as players arrive in this order."""
    return np.argsort(order) < np.arange(len(order) + 1)[:, None]


def _sample_pairs(players: int, count: int, random: np.random.Generator) -> np.ndarray:
    """One side of `count` distinct complementary pairs, spread evenly over the sizes."""
    # Each size has its own intercept, so it says little until it has several coalitions.
    sizes = range(2, players // 2 + 1)
    chosen = np.unique(np.linspace(2, players // 2, max(1, min(len(sizes), count // 4))).round())
    # The middle size holds both sides of its pairs, so it takes half as many.
    sides = {int(size): 2 if 2 * size == players else 1 for size in chosen}
    room = {size: math.comb(players, size) // sides[size] for size in sides}
    quota = dict.fromkeys(room, 0)
    for _ in range(min(count, sum(room.values()))):
        quota[min((s for s in room if quota[s] < room[s]), key=lambda s: quota[s] * sides[s])] += 1
    masks: dict[bytes, np.ndarray] = {}
    for size, wanted in quota.items():
        goal = len(masks) + wanted
        while len(masks) < goal:
            mask = random.permutation(players) < size
            masks.setdefault((mask ^ mask[0]).tobytes(), mask)
    return np.array(list(masks.values()), bool).reshape(-1, players)


def exact(masks: np.ndarray, draws: Draws = ()) -> np.ndarray:
    """The Shapley value, from every coalition (Shapley 1953)."""
    players, sizes = masks.shape[1], masks.sum(axis=1)
    joining = np.array([1 / (players * math.comb(players - 1, s)) for s in range(players)] + [0])
    return np.where(masks.T, joining[sizes - 1], -joining[sizes])


def regression(masks: np.ndarray, draws: Draws) -> np.ndarray:
    """The Shapley-kernel regression, with a free intercept for each coalition size.

    Value saturates with size; without the intercepts that curve would leak into the estimates.
    The values sum exactly to the whole gain, and equal `exact` given every coalition.
    """
    players, sizes = masks.shape[1], masks.sum(axis=1)
    used = np.isin(sizes, (1, players - 1))
    used[[row for draw in draws for row in draw]] = True
    seen = np.flatnonzero(np.bincount(sizes[used], minlength=players) > 1)
    design, kernel = np.zeros(masks.shape), np.zeros(len(masks))
    for size, stands_for in zip(seen.tolist(), _sizes_stood_for(seen, players), strict=True):
        rows = used & (sizes == size)
        design[rows] = masks[rows] - masks[rows].mean(axis=0)
        # The unbiased covariance of a sample drawn without replacement.
        correction = (1 - 1 / math.comb(players, size)) / (rows.sum() - 1)
        kernel[rows] = stands_for * correction / (size * (players - size))
    weighted = design.T * kernel
    # The design cannot see a shift of all values; the added constant pins their sum at zero.
    return np.linalg.solve(weighted @ design + 1 / players, weighted) + _equal_split(masks)


def chains(masks: np.ndarray, draws: Draws) -> np.ndarray:
    """Mean marginals along chains of growing coalitions. Past a chain's end they count as zero."""
    weights = np.zeros(masks.T.shape)
    for before, after in (step for chain in draws for step in itertools.pairwise(chain)):
        player = np.argmax(masks[after] & ~masks[before])
        weights[player, [before, after]] += (-1 / len(draws), 1 / len(draws))
    return weights


def permutation(masks: np.ndarray, draws: Draws) -> np.ndarray:
    """Mean marginals over random orders, with the first place taken exactly.

    The step from no one to one site dwarfs the rest. Left to chance, it would decide the values,
    and a site that never came first would get a narrow interval around the wrong one.
    """
    first = (individual(masks) - ~masks.any(axis=1)) / masks.shape[1]
    weights = first + chains(masks, [chain[1:] for chain in draws])
    return weights - weights.mean(axis=0) + _equal_split(masks)


def group_testing(masks: np.ndarray, draws: Draws) -> np.ndarray:
    """The least-squares form of Jia et al. 2019, on gains over the empty coalition."""
    counts = np.bincount([row for draw in draws for row in draw], minlength=len(masks))
    totals = masks.T * counts * 2 * sum(1 / size for size in range(1, masks.shape[1])) / len(draws)
    totals[:, ~masks.any(axis=1)] -= totals.sum(axis=1, keepdims=True)
    return totals - totals.mean(axis=0) + _equal_split(masks)


def banzhaf(masks: np.ndarray, draws: Draws = ()) -> np.ndarray:
    """The mean with a player less the mean without (Wang and Jia 2023). No draws means all.

    A sample stands for the inner sizes only: the outer ones are few and extreme, so all are used.
    """
    players, sizes = masks.shape[1], masks.sum(axis=1)
    chances = np.full(len(masks), 0.5**players)
    if rows := [row for draw in draws for row in draw]:
        counts = np.bincount(rows, minlength=len(masks))
        inner = (1 - (2 * players + 2) * 0.5**players) * counts / len(rows)
        chances = np.where((sizes <= 1) | (sizes >= players - 1), chances, inner)
    return np.where(masks.T, 2.0, -2.0) * chances


def leave_one_out(masks: np.ndarray, draws: Draws = ()) -> np.ndarray:
    """The value of everyone, less the value of everyone but the player."""
    absent = (~masks).sum(axis=1)
    return (absent == 0).astype(float) - ((absent == 1) & ~masks.T)


def individual(masks: np.ndarray, draws: Draws = ()) -> np.ndarray:
    """The value of the player alone."""
    return ((masks.sum(axis=1) == 1) & masks.T).astype(float)


ESTIMATORS: dict[str, Callable[[np.ndarray, Draws], np.ndarray]] = {
    "exact": exact,
    "leave-one-out": leave_one_out,
    "individual": individual,
    "banzhaf-exact": banzhaf,
    "banzhaf-sampled": banzhaf,
    "regression": regression,
    "permutation": permutation,
    "gtg": chains,
    "group-testing": group_testing,
}


def sampling_errors(name: str, masks: np.ndarray, draws: Draws, values: np.ndarray) -> np.ndarray:
    """`[N, G]` whose product with its transpose is the estimate's covariance: a grouped jackknife."""
    groups, players = min(len(draws), _JACKKNIFE_GROUPS), masks.shape[1]
    kept = ([d for i, d in enumerate(draws) if i % groups != group] for group in range(groups))
    estimates = np.array([ESTIMATORS[name](masks, rest) @ values for rest in kept]).T
    # Only the regression draws without replacement.
    unseen = 1 - 2 * len(draws) / (2**players - 2 * players - 2) if name == "regression" else 1
    deviations = estimates - estimates.mean(axis=1, keepdims=True)
    return deviations * math.sqrt(unseen * (groups - 1) / groups)


def _equal_split(masks: np.ndarray) -> np.ndarray:
    return (masks.all(axis=1).astype(float) - ~masks.any(axis=1)) / masks.shape[1]


def _sizes_stood_for(seen: np.ndarray, players: int) -> np.ndarray:
    """A size that was not sampled lends its weight to the nearest inner ones that were."""
    counts = np.ones(len(seen))
    inner = (seen > 1) & (seen < players - 1)
    for size in set(range(1, players)) - set(seen.tolist()) if inner.any() else ():
        distance = np.where(inner, np.abs(seen - size), players)
        counts += (distance == distance.min()) / (distance == distance.min()).sum()
    return counts


def coalition_weights(design: Design, measure: str) -> np.ndarray:
    """`[players, coalitions]`: the measure's values are these times the coalitions' scores."""
    name = design.estimators[measure]
    return ESTIMATORS[name](design.masks, design.draws.get(name, ()))


def numbered(rows: dict[str, int], masks: np.ndarray) -> list[int]:
    """Each coalition's row. One that is not yet among `rows` is added, and gets the next."""
    return [rows.setdefault(text, len(rows)) for text in as_text(masks)]


@dataclass(frozen=True)
class Designer:
    measures: Iterable[str]
    estimator: str
    seed: int

    def design(self, game: GameName, players: Sequence[str], budget: int, number: int) -> Design:
        count, draws = len(players), {}
        rows = {"0" * count: 0, "1" * count: 1}
        estimators = {
            name: self._estimator(MEASURES[name].rule, count, budget)
            for name in self.measures
            if MEASURES[name].game == game
        }
        for estimator in sorted(set(estimators.values())):
            numbered(rows, _required(estimator, count))
            random = stream(self.seed, "coalitions", estimator, number)
            if drawn := _draw(estimator, count, budget, random):
                draws[estimator] = [numbered(rows, masks) for masks in drawn]
        return Design(players=(*players,), coalitions=(*rows,), estimators=estimators, draws=draws)

    def _estimator(self, rule: str | None, players: int, budget: int) -> str:
        affordable = budget >= 2**players - 1
        if rule == "banzhaf":
            return "banzhaf-exact" if affordable else "banzhaf-sampled"
        if rule != "shapley":
            return "leave-one-out" if rule == "loo" else "individual"
        if players == 1 or (players == 2 and self.estimator == "permutation"):
            return "exact"
        if affordable and self.estimator in ("auto", "exact", "regression"):
            return "exact"
        return "regression" if self.estimator == "auto" else self.estimator
