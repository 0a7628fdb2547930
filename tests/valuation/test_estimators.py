import itertools

import numpy as np
import pytest
import shapiq

from fedmerit.contrib import gtg
from fedmerit.valuation import designs as coalitions
from fedmerit.valuation import designs as estimators
from fedmerit.valuation import settings as views
from fedmerit.valuation.designs import Designer, coalition_weights, exact, leave_one_out, regression
from fedmerit.valuation.values import Source, Uncertainty


def random_game(players, seed):
    masks = coalitions.every_coalition(players)
    return masks, np.random.default_rng(seed).normal(size=len(masks))


def design(measure, estimator, players, budget, seed):
    return Designer([measure], estimator, seed).design(
        "retraining", list(map(str, range(players))), budget, 1
    )


def saturating_game(players, seed=0):
    masks = coalitions.every_coalition(players)
    return masks, 1 - np.exp(masks @ -np.random.default_rng(seed).exponential(0.5, players))


def index(masks):
    return masks @ (1 << np.arange(masks.shape[1]))


def test_the_tutorials_worked_example():
    worth = np.array([0, 5, 10, 30, 15, 40, 60, 100])
    masks = coalitions.every_coalition(3)
    assert exact(masks) @ worth == pytest.approx([22.5, 35, 42.5])
    assert leave_one_out(masks) @ worth == pytest.approx([40, 60, 70])


@pytest.mark.parametrize("players", [2, 3, 5, 8])
@pytest.mark.parametrize("seed", range(3))
def test_the_four_axioms(players, seed):
    masks, worth = random_game(players, seed)
    other, operator = random_game(players, seed + 100)[1], exact(masks)
    assert (operator @ worth).sum() == pytest.approx(worth[-1] - worth[0])
    assert operator @ (2 * worth + other) == pytest.approx(2 * operator @ worth + operator @ other)
    symmetric = operator @ (worth + worth[index(masks[:, [1, 0, *range(2, players)]])])
    assert symmetric[0] == pytest.approx(symmetric[1])
    first_is_null = operator @ worth[index(masks) & ~1]
    assert first_is_null[0] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("players", [3, 6, 9])
@pytest.mark.parametrize("estimator", [exact, regression])
def test_every_coalition_gives_shapiqs_exact_values(players, estimator):
    masks, worth = random_game(players, players)
    computer = shapiq.ExactComputer(
        n_players=players, game=lambda m: worth[index(np.atleast_2d(m))]
    )
    theirs = computer("SV", order=1)
    assert estimator(masks, [[row] for row in range(len(masks))]) @ worth == pytest.approx(
        [theirs[(i,)] for i in range(players)]
    )


@pytest.mark.parametrize("budget", [41, 60, 120, 4000])
def test_sampling_is_exact_for_pairwise_games_under_any_size_curve(budget):
    random = np.random.default_rng(budget)
    single, pairs = random.normal(size=12), np.triu(random.normal(size=(12, 12)), 1)
    found = design("shapley", "auto", 12, budget, budget)
    masks = found.masks
    worth = masks @ single + ((masks @ pairs) * masks).sum(axis=1) + 5 * np.sqrt(masks.sum(axis=1))
    truth = single + (pairs + pairs.T).sum(axis=1) / 2 + 5 * np.sqrt(12) / 12
    assert len({mask.tobytes() for mask in masks}) == len(masks) <= budget + 1
    assert coalition_weights(found, "shapley") @ worth == pytest.approx(truth)


SAMPLERS = [
    ("shapley", "regression"),
    ("shapley", "permutation"),
    ("shapley", "group-testing"),
    ("banzhaf", "auto"),
]


@pytest.mark.parametrize(("measure", "estimator"), SAMPLERS)
def test_errors_fall_with_the_budget_and_intervals_cover_the_truth(measure, estimator):
    every, worth = saturating_game(11)
    truth = (exact if measure == "shapley" else estimators.banzhaf)(every) @ worth
    errors, covered = {100: [], 1000: []}, []
    for budget, seed in itertools.product(errors, range(25)):
        found = design(measure, estimator, 11, budget, seed)
        scores, name = worth[index(found.masks)], found.estimators[measure]
        assert len(scores) <= budget + 1
        errors[budget].append(np.abs(coalition_weights(found, measure) @ scores - truth))
        if budget == 100:
            spread = estimators.sampling_errors(name, found.masks, found.draws[name], scores)
            margins = Uncertainty({"draws": Source(spread, spread.shape[1] - 1)}).margins(
                np.eye(11)
            )
            covered.append(errors[budget][-1] <= margins)
    assert np.mean(errors[100]) > 2 * np.mean(errors[1000])
    assert np.mean(covered) > 0.85


@pytest.mark.parametrize(("measure", "estimator"), SAMPLERS)
def test_the_jump_from_no_one_does_not_fool_the_intervals(measure, estimator):
    every = coalitions.every_coalition(9)
    sizes, covered = every.sum(axis=1), []
    worth = np.where(sizes, 0.85 - 0.05 / sizes.clip(1), 0.5) + np.random.default_rng(0).normal(
        0, 0.003, 512
    )
    truth = (exact if measure == "shapley" else estimators.banzhaf)(every) @ worth
    for found in (design(measure, estimator, 9, 73, seed) for seed in range(30)):
        scores, name = worth[index(found.masks)], found.estimators[measure]
        spread = estimators.sampling_errors(name, found.masks, found.draws[name], scores)
        margins = Uncertainty({"draws": Source(spread, spread.shape[1] - 1)}).margins(np.eye(9))
        covered.append(np.abs(coalition_weights(found, measure) @ scores - truth) <= margins)
    assert np.mean(covered) > 0.85


def test_a_share_is_as_doubtful_as_the_values_near_zero():
    independent = Uncertainty({"rows": Source(0.005 * np.eye(3), 100)})
    assert independent.share_ranges(np.array([1e-5, -0.001, -0.002])).tolist() == [[0] * 3, [1] * 3]
    low, high = independent.share_ranges(np.array([0.09, 0.0, -0.05]))
    assert (0.85 < low[0] < 0.95, 0.05 < high[1] < 0.15, high[2]) == (True, True, 0)
    together = Uncertainty({"rows": Source(np.full((2, 1), 0.01), 100)})
    assert together.share_ranges(np.array([0.1, 0.1])) == pytest.approx(0.5)


def test_every_order_gives_the_exact_value():
    masks, worth = random_game(4, 0)
    chains = [
        index(coalitions.chain(np.array(order))).tolist()
        for order in itertools.permutations(range(4))
    ]
    assert estimators.permutation(masks, chains) @ worth == pytest.approx(exact(masks) @ worth)


def test_group_testing_is_exact_in_expectation():
    # Of four players, a given coalition of one or three is drawn twice as often as one of two.
    masks, worth = random_game(4, 1)
    draws = [
        [row] for row, size in enumerate(masks.sum(axis=1)) for _ in range([0, 2, 1, 2, 0][size])
    ]
    assert estimators.group_testing(masks, draws) @ worth == pytest.approx(exact(masks) @ worth)


def test_banzhaf_equals_shapiqs():
    masks, worth = random_game(5, 2)
    theirs = shapiq.ExactComputer(n_players=5, game=lambda m: worth[index(np.atleast_2d(m))])(
        "BV", order=1
    )
    assert estimators.banzhaf(masks) @ worth == pytest.approx([theirs[(i,)] for i in range(5)])


def test_gtg_saves_evaluations_by_truncating_and_converges_without():
    every, worth = saturating_game(10)

    def run(threshold, seed):
        start = design("shapley", "gtg", 10, 10**4, 0)
        found, rows = gtg.extend(
            start,
            worth[index(start.masks), None],
            lambda masks: worth[index(masks), None],
            np.ones(1),
            10**4,
            np.random.default_rng(seed),
            threshold,
        )
        return coalition_weights(found, "shapley") @ rows[:, 0], len(rows) / max(
            1, len(found.draws["gtg"])
        )

    def mean(threshold):
        estimates, costs = zip(*(run(threshold, seed) for seed in range(20)), strict=True)
        return np.mean(estimates, axis=0), np.mean(costs)

    (whole, cost), (truncated, less), (skipped, _) = mean(0), mean(0.05), run(2, 0)
    assert whole.sum() == pytest.approx(worth[-1])
    assert whole == pytest.approx(exact(every) @ worth, abs=0.01)
    assert truncated == pytest.approx(whole, abs=0.04)
    assert less < 0.8 * cost
    assert not skipped.any()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("l2", [0, 0.6, 0.8]),
        ("minmax", [0, 0.75, 1]),
        ("standard", np.array([-7, 2, 5]) / np.sqrt(26)),
        ("softmax", np.array([1, 8, 16]) / 25),
    ],
)
def test_normalisations_by_hand(name, expected):
    history = np.array([[1.0, 1, 1], [-1, 2, 3]])
    shown = views.view(history, cumulative=True, normalise=name, temperature=np.log(2))
    assert shown[1] == pytest.approx(expected)
    assert np.isnan(shown[0]).all() == (name in ("minmax", "standard"))


def test_moving_averages_by_hand():
    history = np.array([[4.0], [0], [8]])
    assert views.view(history, smooth="mean:2")[:, 0].tolist() == [4, 2, 4]
    assert views.view(history, smooth="exponential:0.25")[:, 0].tolist() == [4, 3, 4.25]
