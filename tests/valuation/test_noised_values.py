"""The default measure under --epsilon."""

import numpy as np
import polars as pl
import pytest
from helpers import run_network, sites, stopped_after, table

import fedmerit

SIZES, PRIVATE = (14_000, 4000, 2000), {"label": "outcome", "epsilon": 3, "pool": 100}


def payouts(results):
    return list(map(float, results["payouts"].values()))


def distinct(task="binary"):
    """A weight of its own keeps any row from being like another."""
    random = np.random.default_rng(0)
    return {
        s: t.with_columns(weight=random.normal(size=len(t))) for s, t in sites(SIZES, task).items()
    }


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("binary", {"model": "glm"}),
        ("binary", {"model": "linear", "rounds": 3, "measure": "aumann-shapley"}),
        ("binary", {"model": "glm", "secure_aggregation": True}),
        ("multiclass", {"model": "glm"}),
        ("regression", {"model": "glm"}),
    ],
)
def test_pay_follows_size_and_quality_within_the_budget(task, options):
    tables, options = distinct(task), PRIVATE | options
    if task == "regression" or "secure_aggregation" in options:
        options |= {"validation": table(500, 9, task).with_columns(weight=np.linspace(-2, 2, 500))}
    noisy = run_network(tables, **options, plant="b=label-noise:0.45")
    a, b, c = payouts(noisy)
    assert noisy["measure"] == "aumann-shapley" and noisy["valuation"]["noised"]
    assert b < 10 and a / (a + c) == pytest.approx(7 / 8, abs=0.08)
    assert all(2.9 < own["epsilon"] <= 3 for own in noisy["privacy"].values())


def test_exact_copies_earn_nothing():
    tables = distinct()
    results = fedmerit.run(tables | {"b": pl.concat([tables["b"]] * 3)}, **PRIVATE, model="glm")
    assert results["valuation"]["sites"]["b"]["counted"] == pytest.approx(4000, rel=0.1)
    assert payouts(results)[1] < 28


def test_it_resumes_and_verifies_and_no_statement_promises_more_than_a_typical_row(tmp_path):
    options = PRIVATE | {"model": "glm", "out": tmp_path / "run"}
    stopped_after(5, sites(SIZES), **options)
    run_network(sites(SIZES), **options, resume=True)
    fedmerit.verify(tmp_path / "run")
    assert "never more" in (tmp_path / "run/statements/1-a.html").read_text()
