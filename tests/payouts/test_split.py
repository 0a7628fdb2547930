"""Splits, costs first, floors and caps, on tables of contributions."""

import hashlib
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from helpers import command
from scipy.optimize import brentq

import fedmerit

SPLIT = "base=10,rows=30,merit=60"
THREE = [("a", 6, 100, 50), ("b", 3, 100, 30), ("c", -1, 400, 20)]
COLUMNS = "site contribution rows cost"


def pay(rows=THREE, columns=COLUMNS, **options):
    return fedmerit.pay(pl.DataFrame(rows, schema=columns.split(), orient="row"), **options)


def total(amounts):
    return sum(map(Decimal, amounts))


def random_case(seed):
    """Rows of a table with periods that some sites miss, and terms that can be met."""
    random = np.random.default_rng(seed)
    count, periods = random.integers(2, 8), random.integers(1, 5)
    pool = int(random.integers(10 ** random.integers(2, 14)))
    rows = [
        (t, f"s{site}", round(random.normal(1, 1), 3), random.integers(1, 900), random.integers(9))
        for t in range(periods)
        for site in range(count)
        if site == t % count or t == 0 or random.random() < 0.7
    ]
    low, high = sorted(random.integers(0, 1001, 2).tolist())
    terms = {
        "pool": Decimal(pool) / 100,
        "split": {"base": low / 10, "rows": (high - low) / 10, "merit": (1000 - high) / 10},
        "costs_first": bool(random.integers(2)),
    }
    if pool > 100_000:
        terms["floor"] = Decimal(int(random.uniform(0, 0.7) * pool / count)) / 100
        terms["cap"] = Decimal(int(random.uniform(0.8, 2) * pool / count)) / 100
    if random.integers(2):
        budgets = random.multinomial(pool, random.dirichlet(np.ones(periods)))
        terms["budgets"] = [Decimal(int(cents)) / 100 for cents in budgets]
    return rows, terms, random


def test_a_split_matches_a_case_worked_by_hand():
    # Costs take 100. Of the other 900: 90 equally, 270 as 1:1:4, and 540 as 2:1:0.
    paid = pay(pool=1000, split=SPLIT, costs_first=True, currency="eur")
    assert {
        site: list(own["parts"].values()) for site, own in paid["payment"]["sites"].items()
    } == {
        "a": ["50.00", "30.00", "45.00", "360.00"],
        "b": ["30.00", "30.00", "45.00", "180.00"],
        "c": ["20.00", "30.00", "180.00", "0.00"],
    }
    assert paid["payouts"] == {"a": "485.00", "b": "285.00", "c": "230.00"}
    assert paid.payouts["part_merit"].sum() == 540 and set(paid.payouts["currency"]) == {"EUR"}


def test_limits_match_cases_worked_by_hand():
    assert pay(pool=900, floor=90)["payouts"] == {"a": "540.00", "b": "270.00", "c": "90.00"}
    assert pay(pool=900, cap="a=400")["payouts"] == {"a": "400.00", "b": "500.00", "c": "0.00"}
    # The floor that b would need at first is passed once a is capped.
    both = pay(pool=900, cap="a=400", floor={"b": 450, "c": 10})
    assert both["payouts"] == {"a": "400.00", "b": "490.00", "c": "10.00"}
    assert [own["limit"] for own in both["payment"]["sites"].values()] == ["cap", None, "floor"]


def test_a_cap_never_hands_money_to_a_site_with_no_claim():
    payment = pay(pool=900, cap=400)["payment"]
    assert (payment["sites"]["c"]["amount"], payment["unspent"]) == ("0.00", "100.00")
    assert any("100.00 is unspent" in note for note in payment["notes"])


@pytest.mark.slow
def test_every_sum_is_exact_and_every_limit_is_kept(settled):
    for rows, terms, random in map(random_case, range(80)):
        paid = settled(rows, f"period {COLUMNS}", **terms)
        payment, sites = paid["payment"], paid["payment"]["sites"].values()
        unspent, costs = Decimal(payment["unspent"]), total(own["cost"] for own in sites)
        assert total(paid["payouts"].values()) + unspent == terms["pool"]
        for own in sites:
            amount = Decimal(own["amount"])
            assert total(own["parts"].values()) == amount == total(own["by_period"])
            assert min(map(Decimal, own["by_period"])) >= 0
            assert terms.get("floor", 0) <= amount <= terms.get("cap", terms["pool"])
            if terms["costs_first"] and costs <= terms["pool"]:
                assert own["parts"]["costs"] == own["cost"] and amount >= Decimal(own["cost"])
        assert not unspent or (unspent > 0 and any(own["limit"] == "cap" for own in sites))
        rest = max(0, terms["pool"] - costs * terms["costs_first"])
        for part, percent in terms["split"].items():
            pot = total(own["parts"].get(part, 0) for own in sites)
            assert abs(pot - rest * Decimal(str(percent)) / 100) < Decimal("0.01")
        for place, budget in enumerate(terms.get("budgets", ())):
            # A period without merit hands that part on, and none is paid early.
            so_far = total(cents for own in sites for cents in own["by_period"][: place + 1])
            assert so_far <= budget + sum(terms["budgets"][:place])
        shuffled = [rows[place] for place in random.permutation(len(rows))]
        assert dict(pay(shuffled, f"period {COLUMNS}", **terms)) == paid


def test_limits_agree_with_a_root_finder():
    for seed in range(30):
        random = np.random.default_rng(seed)
        values = random.exponential(size=8).round(3) + 0.01
        floors, caps = random.integers(0, 100, 8), random.integers(130, 400, 8)
        names = list("abcdefgh")
        paid = pay(
            list(zip(names, values, strict=True)),
            "site contribution",
            pool=1000,
            floor=dict(zip(names, floors, strict=True)),
            cap=dict(zip(names, caps, strict=True)),
        )
        level = brentq(
            lambda x, v, *ends: (x * v).clip(*ends).sum() - 1000, 0, 1e6, (values, floors, caps)
        )
        expected = (level * values).clip(floors, caps)
        assert list(map(float, paid["payouts"].values())) == pytest.approx(expected, abs=0.05)


@pytest.mark.slow
def test_more_merit_never_pays_less_under_any_terms(settled):
    for rows, terms, random in map(random_case, range(40)):
        before = settled(rows, f"period {COLUMNS}", **terms)["payouts"]
        period, site, value, *rest = rows[place := random.integers(len(rows))]
        rows[place] = period, site, value + random.exponential(), *rest
        after = settled(rows, f"period {COLUMNS}", **terms)["payouts"]
        assert Decimal(after[site]) >= Decimal(before[site]) - Decimal("0.02")


def test_each_period_is_split_among_those_present():
    rows = [(1, "a", 1, 100), (1, "b", 3, 300), (2, "a", 1, 100)]
    sites = pay(rows, "period site contribution rows", budgets="200,100", split=SPLIT)["payment"][
        "sites"
    ]
    assert [own["by_period"] for own in sites.values()] == [["55.00", "100.00"], ["145.00", "0.00"]]


def test_the_budget_fails_to_balance_when_the_terms_do_not_fit_the_pool():
    def verdict(rows=THREE, **terms):
        return pay(rows, **terms)["payment"]["properties"]["budget_balance"]["verdict"]

    assert verdict(pool=900, cap=600) == verdict(THREE[:2], reward="flexible", pool=900) == "holds"
    assert verdict(pool=900, cap=400) == "fails"
    assert verdict(pool=99, costs_first=True) == "fails"
    assert verdict(THREE[:2], reward="flexible", pool=80) == "fails"


def test_payouts_are_not_called_fair_for_following_their_own_figures():
    for terms in ({}, {"cost": 5}, {"cost": {"a": 1, "b": 9}, "costs_first": True}):
        paid = pay([("a", 1), ("b", 2)], "site contribution", pool=100, **terms)
        assert (
            paid["payment"]["properties"]["collaboration_fairness"]["verdict"] == "does not apply"
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "base=10,merit=60"}, "add up to 70, not 100"),
        ({"split": "base=0.4,merit=0.6"}, "add up to 1, not 100"),
        ({"split": "size=40,merit=60"}, "'size' is not base, rows or merit"),
        ({"split": "base=-10,merit=110"}, "gives no percentage"),
        ({"split": "merit"}, "gives no percentage"),
        ({"split": "base=50,base=50"}, "given twice"),
        ({"split": "rows=100"}, "no column 'rows'"),
        ({"split": SPLIT, "reward": "fli"}, "Remove --split"),
        ({"cap": 5, "reward": "flexible"}, "Remove --cap"),
        ({"costs_first": True}, "needs the sites' costs"),
        ({"floor": 51}, "floors take 102.00, and the pool is 100.00"),
        ({"floor": "a=60", "cost": 45, "costs_first": True}, "costs that come first, take 105.00"),
        ({"floor": 20, "cap": "b=10"}, "--floor of 'b', 20.00, is above its --cap"),
        ({"cost": 20, "costs_first": True, "cap": 10}, "--cost of 'a', 20.00, is above"),
        ({"floor": ["a=1", "a=2"]}, "gives a site twice"),
        ({"cap": "z=1"}, "--cap names no site"),
        ({"cap": "30%"}, "is not an amount"),
        ({"currency": "€"}, "no currency code"),
        ({"payment_date": "31/03/2025"}, "is not a date"),
    ],
)
def test_bad_rules_are_refused(options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        pay([("a", 1), ("b", 2)], "site contribution", pool=100, **options)


def test_rows_must_be_whole():
    with pytest.raises(fedmerit.InputError, match="column 'rows'"):
        pay([("a", 1, 2.5), ("b", 2, 3.0)], "site contribution rows", pool=1)


def test_a_table_is_compared_with_the_plain_rules():
    found = pay(pool=900, split=SPLIT, compare=True)
    assert found.table.row(2) == ("c", 300, 600, None, None, 210)
    assert list(found["missing"]) == ["shapley", "aumann-shapley"]


def test_the_command_takes_every_rule_and_the_csv_only_gains_columns(tmp_path):
    pl.DataFrame(THREE, schema=COLUMNS.split(), orient="row").write_csv(tmp_path / "t.csv")
    rules = f"--pool 1000 --split {SPLIT} --costs-first --floor c=250 --cap 400 --currency CHF"
    output = command("pay", tmp_path / "t.csv", *rules.split(), "--out", out := tmp_path / "out")
    assert "1,000.00 CHF is paid" in output and "Held at the cap: 'a'" in output
    table = pl.read_csv(out / "payouts.csv", infer_schema=False)
    assert ",".join(table.columns).startswith(
        "site,payout,low,high,contribution,share,cost,status,"
    )
    assert table.select("payout", "part_adjustment", "currency").row(0) == (
        "400.00",
        "-85.00",
        "CHF",
    )
    digest = hashlib.sha256((out / "payouts.json").read_bytes()).hexdigest()
    assert digest in (out / "statements" / "1-a.html").read_text()
