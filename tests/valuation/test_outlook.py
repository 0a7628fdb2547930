"""What further rows would add."""

import numpy as np
import polars as pl
import pytest
from helpers import run_network

QUICK = {"label": "y", "model": "glm", "measure": "aumann-shapley", "skip_pooled": True}
WEIGHTS = np.linspace(-1, 1, 12)


def drawn(rows, random):
    x = random.normal(size=(rows, len(WEIGHTS)))
    return pl.DataFrame(x).with_columns(y=x @ WEIGHTS + random.logistic(size=rows) > 0)


def test_twice_the_rows_lower_the_loss_as_theory_has_it():
    """With p parameters and n rows, the expected excess log loss is p / 2n."""
    random, sizes = np.random.default_rng(0), {"a": 3000, "b": 1500, "c": 500}
    results = run_network({site: drawn(rows, random) for site, rows in sizes.items()}, **QUICK)
    expected = {
        site: len(WEIGHTS) / 2 * (1 / 5000 - 1 / (5000 + rows)) for site, rows in sizes.items()
    }
    assert results["valuation"]["outlook"]["doubling"] == pytest.approx(expected, rel=0.2)


def test_a_rare_level_is_worth_most_and_wrong_labels_get_no_forecast(tmp_path):
    random = np.random.default_rng(0)
    tables = {
        site: drawn(3000, random).with_columns(
            ward=random.choice(["<b>", "x", "y"], 3000, p=[0.03, 0.5, 0.47])
        )
        for site in "abc"
    }
    results = run_network(tables, **QUICK, plant="c=label-noise:0.3", harmful="keep", out=tmp_path)
    outlook = results["valuation"]["outlook"]
    best = outlook["kinds"][0]
    # It alone informs its own coefficient, as much as all rows do each of the 14.
    assert (best["column"], best["level"]) == ("ward", "<b>")
    assert best["worth"] == pytest.approx((12 + 1 / 0.03) / 14, rel=0.35)
    assert [site for site, gain in outlook["doubling"].items() if gain is None] == ["c"]
    page = (tmp_path / "report.html").read_text()
    assert "What next?" in page and "&lt;b&gt;" in page and "check its labels first" in page
