"""Paying for more than accuracy, and offers in the study's own units."""

from decimal import Decimal

import polars as pl
import pytest
from helpers import people, run_network

import fedmerit

OPTIONS = {"label": "hired", "sensitive": "sex", "rounds": 8, "model": "linear", "pool": 1000}


def part(results, name):
    return {site: float(own["parts"][name]) for site, own in results["payment"]["sites"].items()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Site b has no women, and site c's labels are the only ones without bias."""
    tables = {
        "a": people(2000, 0, bias=3),
        "b": people(2000, 1, bias=3).filter(sex="m"),
        "c": people(3000, 2, bias=0),
    }
    split = "merit=50,fairness=30,coverage:F=20"
    return run_network(tables, **OPTIONS, split=split, out=tmp_path_factory.mktemp("run"))


def test_each_dimension_goes_to_the_sites_that_bring_it(run):
    assert part(run, "fairness") == {"a": 0, "b": 0, "c": 300}
    assert part(run, "coverage") == pytest.approx({"a": 80, "b": 0, "c": 120}, abs=4)
    assert sum(map(Decimal, run["payouts"].values())) == 1000 and fedmerit.verify(run.folder)
    assert "For coverage" in min((run.folder / "statements").iterdir()).read_text()
    assert all(
        float(own["low"]) >= part(run, "fairness")[s] for s, own in run["payment"]["sites"].items()
    )


def test_coverage_without_a_name_gives_every_group_an_equal_part(run):
    paid = fedmerit.pay(run.folder, split="coverage=100", dry_run=True)
    women, men = {"a": 800, "b": 0, "c": 1200}, {"a": 1200, "b": 1200, "c": 1800}
    expected = {site: 500 * (women[site] / 2000 + men[site] / 4200) for site in men}
    assert part(paid, "coverage") == pytest.approx(expected, abs=10)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("coverage:x=100", "there is no group 'x'"),
        ("fairness:odds=100", "equalized-odds"),
        ("rows:f=100", "'rows:f' is not base"),
    ],
)
def test_a_dimension_that_the_run_lacks_is_refused(run, split, message):
    with pytest.raises(fedmerit.InputError, match=message):
        fedmerit.pay(run.folder, split=split, dry_run=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "fairness=100", "sensitive": None}, "Run with --sensitive"),
        ({"split": "fairness=100", "measure": "volume"}, "includes loo"),
        ({"split": "coverage=100", "epsilon": 3, "validation": people(99, 2)}, "own exact counts"),
    ],
)
def test_a_dimension_that_cannot_be_measured_is_refused_before_training(options, message, tmp_path):
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(
            {"a": people(900, 0), "b": people(900, 1)}, **OPTIONS | options, out=tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


def test_a_statement_says_when_no_site_adds_fairness(tmp_path):
    tables = {site: people(600, seed) for seed, site in enumerate("abc")}
    run_network(tables, **OPTIONS, split="fairness=40,merit=60", out=tmp_path)
    assert (
        "since no site clearly adds fairness"
        in min((tmp_path / "statements").iterdir()).read_text()
    )


@pytest.mark.parametrize("reward", ["contract", "rate"])
def test_offers_follow_cost_and_quality_in_any_unit_of_money(reward):
    def offered(unit=1, costs=(100, 100, 100), qualities=(0.9, 0.8, 0.7)):
        table = {"site": list("abc"), "contribution": 1, "quality": qualities}
        frame = pl.DataFrame(table | {"cost": [unit * cost for cost in costs]})
        sites = fedmerit.pay(frame, reward=reward, pool=unit * 1000)["payment"]["sites"].values()
        return [float(s["amount"]) / unit for s in sites], [float(s["cost"]) / unit for s in sites]

    amounts, costs = offered()
    assert amounts == pytest.approx(offered(150)[0], abs=0.05) and 100 < sum(amounts) <= 1000
    assert amounts == sorted(amounts, reverse=True)
    # A menu may offer several types one item. The better type then keeps more of it.
    for found in ((amounts, costs), offered(costs=(50, 100, 150), qualities=(0.8,) * 3)):
        best, middle, worst = (amount - cost for amount, cost in zip(*found, strict=True))
        assert best > middle > worst >= 0
