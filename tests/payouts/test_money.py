"""The schemes that share money, on tables of contributions."""

from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from helpers import command
from scipy.optimize import minimize, minimize_scalar

import fedmerit
from fedmerit.contrib.incentives import best_rate, local_errors, menu
from fedmerit.core.registry import read_settings
from fedmerit.payouts.terms import MONEY


def pay(rows, columns="site contribution", **options):
    return fedmerit.pay(pl.DataFrame(rows, schema=columns.split(), orient="row"), **options)


def amounts(paid):
    return {site: Decimal(amount) for site, amount in paid["payouts"].items()}


def verdicts(paid):
    return {name: found["verdict"] for name, found in paid["payment"]["properties"].items()}


def random_case(seed):
    random = np.random.default_rng(seed)
    rows = [
        (
            period,
            f"s{site}",
            round(random.normal(1, 1), random.integers(4)),
            random.integers(500) / 100,
        )
        for period in range(1, random.integers(2, 6))
        for site in range(random.integers(2, 8))
    ]
    return rows, str(Decimal(int(random.integers(10 ** random.integers(1, 13)))) / 100), random


@pytest.mark.slow
@pytest.mark.parametrize("reward", ["proportional", "fli", "flexible"])
def test_payouts_balance_are_not_negative_and_ignore_the_order_of_rows(reward, settled):
    for seed in range(25):
        rows, pool, random = random_case(seed)
        paid = settled(rows, "period site contribution cost", pool=pool, reward=reward)
        unspent = Decimal(paid["payment"]["unspent"])
        assert sum(amounts(paid).values()) + unspent == Decimal(pool)
        assert min(amounts(paid).values()) >= 0
        assert unspent == 0 or (reward == "flexible" and unspent > 0)
        shuffled = [rows[place] for place in random.permutation(len(rows))]
        read = pay(shuffled, "period site contribution cost", pool=pool, reward=reward)
        assert dict(read) == paid


@pytest.mark.slow
@pytest.mark.parametrize(("reward", "costs"), [("proportional", 1), ("fli", 0), ("fli", 1)])
def test_more_contribution_never_pays_less(reward, costs, settled):
    def earned(rows, site, period):
        paid = settled(rows, "period site contribution cost", pool=pool, reward=reward)
        # Once there are costs, FLI's queues can later take back more than a rise brought.
        by_period = paid["payment"]["sites"][site]["by_period"][
            : period if reward == "fli" and costs else None
        ]
        return sum(map(Decimal, by_period))

    for seed in range(25):
        rows, pool, random = random_case(seed)
        rows = [(*row[:3], row[3] * costs) for row in rows]
        place = random.integers(len(rows))
        period, site, value, cost = rows[place]
        before = earned(rows, site, period)
        rows[place] = period, site, value + random.exponential(), cost
        assert earned(rows, site, period) >= before


def test_odd_cents_go_by_remainder_then_contribution_then_name():
    assert pay([("b", 1), ("c", 1), ("a", 1)], pool=100)["payouts"] == {
        "a": "33.34",
        "b": "33.33",
        "c": "33.33",
    }
    assert pay([("a", 0.1), ("b", 0.3)], pool="0.02")["payouts"] == {"a": "0.00", "b": "0.02"}
    assert (
        pay([("a", 0.1), ("b", 0.2)], pool="999999999999999.99")["payouts"]["a"]
        == "333333333333333.33"
    )


def test_negative_and_all_zero_contributions_have_stated_rules():
    paid = pay([("a", 0.02), ("b", -0.03)], pool=10)
    assert paid["payouts"] == {"a": "10.00", "b": "0.00"}
    assert "never charged: 'b'" in paid["payment"]["notes"][0]
    for reward in ("proportional", "fli"):
        paid = pay([("a", 0.0), ("b", -1.0)], pool=10, reward=reward)
        assert paid["payouts"] == {"a": "5.00", "b": "5.00"}
        assert "equal split" in paid["payment"]["notes"][0]


def test_a_flexible_budget_is_the_smallest_that_covers_the_costs():
    rows = [("a", 3, 10), ("b", 1, 20), ("c", 0, 5)]
    paid = pay(rows, "site contribution cost", reward="flexible")
    assert paid["payouts"] == {"a": "60.00", "b": "20.00", "c": "0.00"}
    assert any("No budget can cover the cost of 'c'" in note for note in paid["payment"]["notes"])
    assert (
        verdicts(pay(rows[:2], "site contribution cost", reward="flexible"))[
            "individual_rationality"
        ]
        == "holds"
    )
    capped = pay(rows[:2], "site contribution cost", reward="flexible", pool=40)
    assert capped["payouts"] == {"a": "30.00", "b": "10.00"}
    assert capped["payment"]["properties"]["individual_rationality"]["figure"] == -10


def test_fli_matches_a_case_worked_step_by_step():
    # 1: weights a = 10 + 30, b = 10 + 10. Pay 20 and 10; a is owed 10.
    # 2: a = 20 + 10 (owed) + 10 (cost) + 30 (mean cost), b = 20 + 10. Pay 14 and 6.
    #    Owed: a 6, b 4. Waiting: a 30 - 14 = 16.
    # 3: a is absent: 6 + 16 + 20 (mean cost) = 42. b = 4 + 4 (owed) + 10 + 10 = 28. Pay 60 and 40.
    rows = [
        (1, "a", 10, 30, 30),
        (1, "b", 10, 10, 30),
        (2, "a", 20, 10, 20),
        (2, "b", 20, 10, 20),
        (3, "b", 4, 10, 100),
    ]
    paid = pay(rows, "period site contribution cost budget", reward="fli", set={"omega": 1})[
        "payment"
    ]
    assert paid["sites"]["a"]["by_period"] == ["20.00", "14.00", "60.00"]
    assert paid["sites"]["b"]["by_period"] == ["10.00", "6.00", "40.00"]


def test_fli_without_costs_is_proportional():
    rows = [(period, site, period + ord(site) % 5) for period in (1, 2, 3) for site in "abc"]
    fli, plain = (
        pay(rows, "period site contribution", budgets="10,0,33.33", reward=r)
        for r in ("fli", "proportional")
    )
    assert fli["payouts"] == plain["payouts"]


def test_fli_repays_a_delayed_site_sooner():
    # The early site bears its cost while there is no money yet, and adds little afterwards.
    rows = [(t, "early", 5 if t < 3 else 1, 30 if t < 3 else 0) for t in range(1, 11)]
    rows += [(t, "late", 5, 1) for t in range(3, 11)]

    def repaid(reward):
        paid = pay(rows, "period site contribution cost", budgets=[0, 0] + [60] * 8, reward=reward)
        so_far = np.cumsum(
            [float(amount) for amount in paid["payment"]["sites"]["early"]["by_period"]]
        )
        return int(np.argmax(so_far >= 60)) + 1, verdicts(paid)

    (fli, _), (proportional, _) = repaid("fli"), repaid("proportional")
    assert 3 <= fli <= 4 < proportional == 8


def test_each_property_can_hold_and_fail():
    columns = "period site contribution cost"
    rows = [
        (t, site, value, cost) for t in (1, 2) for site, value, cost in (("a", 2, 40), ("b", 1, 1))
    ]
    poor = verdicts(pay(rows, columns, budgets="0,30"))
    rich = verdicts(pay(rows, columns, budgets="600,300"))
    for name in (
        "individual_rationality",
        "collaboration_fairness",
        "early_contribution",
        "regret_distribution",
    ):
        assert (poor[name], rich[name]) == ("fails", "holds")
    assert rich["budget_balance"] == "holds"
    assert (
        rich["robustness"]
        == verdicts(pay([("a", 1), ("b", 2)], pool=1))["early_contribution"]
        == "does not apply"
    )


@pytest.mark.parametrize(
    ("budget", "counts"), [(10_000, [1] * 5), (200, [1] * 5), (10_000, [9, 1, 9, 1, 1])]
)
def test_the_contract_menu_is_truthful_and_as_good_as_a_general_solver(budget, counts):
    settings, counts = read_settings([], {"contract": MONEY["contract"]}), np.array(counts)
    qualities = np.linspace(0.2, 0.92, 5)
    work = -np.log(qualities)
    frequencies, rewards, costs = menu(qualities, counts, budget * counts.sum(), settings)
    surplus = rewards - 20 - work[:, None] * 200 * frequencies**2
    assert rewards[0] == pytest.approx(costs[0])
    assert (surplus.diagonal() >= surplus.max(axis=1) - 1e-9).all()
    assert counts @ rewards <= budget * counts.sum() + 1e-6

    def profit(x):
        return counts @ (800 * np.log((590 - 100 * work / x[:5]).clip(1e-9)) - 100 * x[5:]) / 1000

    def slack(x):
        gains = 100 * x[5:] - 20 - work[:, None] * 200 * x[:5] ** 2
        choices = (gains.diagonal()[:, None] - gains)[~np.eye(5, dtype=bool)]
        return np.array([*gains.diagonal(), *choices, counts @ (budget - 100 * x[5:])]) / 100

    start = np.r_[np.full(5, 0.5), np.full(5, 1.5)]
    solved = minimize(
        lambda x: -profit(x),
        start,
        constraints={"type": "ineq", "fun": slack},
        bounds=[(0.28, 50)] * 10,
        tol=1e-10,
    )
    assert profit(np.r_[frequencies, rewards / 100]) == pytest.approx(-solved.fun, abs=1e-4)


def test_contracts_stay_within_the_pool_or_are_refused():
    rows = [("a", 1, 0.6), ("b", 1, 0.9), ("c", 1, 0.9)]
    paid = pay(rows, "site contribution quality", reward="contract", pool=100)
    assert amounts(paid)["a"] < amounts(paid)["c"] and sum(amounts(paid).values()) <= 100
    assert (
        verdicts(pay(rows, "site contribution quality", reward="contract", pool=1000))[
            "individual_rationality"
        ]
        == "holds"
    )
    with pytest.raises(fedmerit.InputError, match="Raise --pool"):
        pay(rows, "site contribution quality", reward="contract", pool=60)


def test_sites_answer_a_rate_as_best_they_can_and_the_rate_is_the_payers_best():
    settings, computing = (
        read_settings(["worth=500"], {"rate": MONEY["rate"]}),
        np.array([1.0, 4.0, 9.0]),
    )
    rates = np.linspace(0, 200, 2001)
    errors = local_errors(rates, computing, settings)
    assert (np.diff(errors, axis=0) <= 0).all() and (errors[0] == 1).all()
    for rate, row in zip(rates[::250], errors[::250], strict=True):
        for cost, error in zip(computing, row, strict=True):
            best = minimize_scalar(
                lambda x, r=rate, c=cost: (1 + x) * (0.5 - 0.5 * c * np.log(x)) - r * (1 - x),
                bounds=(1e-9, 1),
            )
            assert error == pytest.approx(best.x, abs=1e-4)
    bills = rates * (1 - errors).sum(axis=1)
    gains = 500 * (1 - 10 ** (-3 * (1 - errors.max(axis=1)))) - bills
    for budget in (1000, 30):
        assert best_rate(computing, budget, settings) == pytest.approx(
            rates[np.where(bills <= budget, gains, -1e9).argmax()], abs=0.1
        )
    paid = amounts(
        pay([("a", 1, 1), ("b", 1, 9)], "site contribution cost", reward="rate", pool=30)
    )
    assert paid["a"] > paid["b"] > 0 and sum(paid.values()) <= 30


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("site,contribution\na,1\nb,2", {}, "Give --pool"),
        ("site,contribution\na,1\nb,2", {"pool": "10,000"}, "is not an amount"),
        ("site,contribution\na,1\nb,2", {"pool": "10.000"}, "is not an amount"),
        ("site,contribution\na,1\nb,2", {"pool": -5}, "is not an amount"),
        ("site,contribution,costs\na,1,1\nb,2,1", {"pool": 1}, "'costs' is not known"),
        ("site,contribution\na,1\nA,2", {"pool": 1}, "line 3: site 'A' is listed twice"),
        ("site,contribution\na,1\nb,", {"pool": 1}, "line 3, column 'contribution'"),
        ("site,contribution,cost\na,1,-1\nb,2,1", {"pool": 1}, "negative"),
        ("site,contribution,budget\na,1,5\nb,2,6", {}, "differs from line 2"),
        ("site,contribution\na,1\nb,2", {"pool": 1, "reward": "flexible"}, "Give --cost"),
        ("site,contribution\na,1\nb,2", {"pool": 1, "cost": "a=1"}, "leaves out 'b'"),
        ("site,contribution\na,1\nb,2", {"pool": 1, "set": "omega=1"}, "no setting"),
        ("site,contribution\na,1\nb,2", {"pool": 1, "reward": "rffl"}, "trains models"),
    ],
)
def test_bad_terms_and_tables_are_refused(tmp_path, text, options, message):
    (tmp_path / "claims.csv").write_text(text)
    with pytest.raises(fedmerit.InputError, match=message):
        fedmerit.pay(tmp_path / "claims.csv", **options)


@pytest.mark.slow
def test_the_command_pays_a_table_as_a_spreadsheet_saves_it(tmp_path):
    text = "Period;Site;Contribution;Cost\n31.12.2025;=1+1;0,5;1,50\n30.06.2025;../b;1,5;2\n"
    (tmp_path / "claims.csv").write_text(text)
    output = command(
        "pay",
        tmp_path / "claims.csv",
        "--pool",
        "100",
        "--reward",
        "fli",
        "--out",
        tmp_path / "out",
    )
    assert "100.00 is paid over 2 periods" in output
    assert pl.read_csv(tmp_path / "out" / "payouts.csv")["site"].to_list() == ["../b", "'=1+1"]
    assert sorted(path.name for path in (tmp_path / "out" / "statements").iterdir()) == [
        "1-b.html",
        "2-1-1.html",
    ]
    assert (
        "30.06.2025: 50.00 for 1.5000; 31.12.2025: 0.00 for 0.0000"
        in (tmp_path / "out" / "statements" / "1-b.html").read_text()
    )
