"""What a site can do to its file in a spreadsheet does not raise its pay. The scorecard has the rest."""

import edits
import numpy as np
import polars as pl
import pytest
from helpers import already_read, real_data, run_network, warnings_of
from problems import sample
from tables import STROKE_OPTIONS, deal, heart

from fedmerit.payouts.reasons import reasons

MEASURE = "aumann-shapley"
QUICK = {"label": "y", "model": "glm", "measure": MEASURE, "rounds": 1, "skip_pooled": True}
QUICK |= {"harmful": "keep"}


def dealt(problem="Weak signal", shares=(0.25,) * 4, rows=8000, seed=0):
    return deal(sample(problem, rows, seed), shares, rows, seed)


def edited(tables, edit, **options):
    changed = tables | {"b": edit(tables["b"], np.random.default_rng(1))}
    return run_network(changed, **QUICK | options)


def share(results, owner="b"):
    found = results["contributions"][MEASURE]
    return sum(own["share"] for site, own in found.items() if site[0] == owner)


def kinds(results, site="b"):
    return {flag["kind"] for flag in results["flags"] if flag["site"] == site}


@pytest.mark.parametrize("problem", ["Weak signal", "Number"])
@pytest.mark.parametrize("edit", edits.EDITS)
def test_an_edit_gains_under_three_points_and_draws_no_flag_on_the_others(problem, edit):
    results = edited(dealt(problem), edits.EDITS[edit])
    assert 0.2 < share(results) < 0.28
    assert not {flag["site"] for flag in results["flags"]} - {"b"}
    if problem == "Weak signal":
        assert kinds(results) in ({"copied-rows"}, {"fits-too-well"})


@pytest.mark.parametrize("edit", [edits.tripled, edits.self_predicted, edits.leaking])
def test_nor_with_two_sites_a_validation_file_masks_or_an_owner(edit):
    assert share(edited(dealt(shares=[0.5] * 2, rows=4000), edit)) < 0.53
    tables = dealt(rows=6000)
    assert share(edited(tables, edit, validation=sample("Weak signal", 2000, 9))) < 0.28
    assert share(edited(tables, edit, secure_aggregation=True)) < 0.28
    own = edit(tables["b"], np.random.default_rng(1))
    halves = {"b": own[: len(own) // 2], "b1": own[len(own) // 2 :]}
    if edit is not edits.tripled:
        assert share(run_network(tables | halves, **QUICK, owner={"b1": "b"})) < 0.28


def test_of_two_sites_only_one_with_grossly_wrong_labels_is_paid_less():
    tables = dealt(shares=[0.5] * 2, rows=12_000)
    assert share(edited(tables, lambda *given: edits.with_wrong_labels(*given, 0.3))) < 0.1
    selected = edited(tables, edits.without_worst)
    assert share(selected) == pytest.approx(0.85 / 1.85, abs=0.01)
    assert warnings_of(selected, "two-halves")


def test_a_rule_of_its_own_on_a_column_of_its_own_earns_nothing():
    tables = {s: own.with_columns(z=pl.lit(0.0)) for s, own in dealt("Number").items()}
    z = np.random.default_rng(0).normal(size=len(tables["b"]))
    tables["b"] = tables["b"].with_columns(z=z, y=3 * z)
    results = run_network(tables, **QUICK)
    assert results["valuation"]["sites"]["b"]["measured"] > 0 and share(results) < 0.02


def test_rows_that_tell_more_earn_more():
    tables = dealt("Number")
    wide = sample("Number", 8000, 7).filter(pl.col("column_0").abs() > 1.15)
    results = run_network(tables | {"b": wide[:2000]}, **QUICK, pool=100)
    assert results["valuation"]["sites"]["b"]["worth"] > 1.15
    assert not any("lowers its share" in said for said in reasons(results, "b"))
    assert any("lowers its share" in said for said in reasons(results, "a"))


@pytest.mark.parametrize(("wrong", "most"), [(0.1, 0.2), (0.3, 0.08)])
def test_shuffled_numbers_earn_less_whole_or_as_ten_sites(wrong, most):
    tables = dealt("Number", rows=12_000)
    own = edits.with_wrong_labels(tables["b"], np.random.default_rng(1), wrong)
    tables = already_read(tables)
    whole = share(run_network(tables | {"b": own}, **QUICK))
    pieces = {f"b{part or ''}": own[part::10] for part in range(10)}
    assert whole <= most and share(run_network(tables | pieces, **QUICK)) < whole + 0.03


def test_rows_drawn_from_a_sites_own_model_are_flagged_by_their_scatter():
    random, weights = np.random.default_rng(0), np.linspace(-0.5, 0.5, 60)

    def drawn(rows, weights):
        x = random.normal(size=(rows, 60))
        return pl.DataFrame(x).with_columns(y=x @ weights + random.normal(size=rows))

    tables = {site: drawn(1500, weights) for site in "abcd"}
    assert not run_network(tables, **QUICK)["flags"]
    few = tables["b"][:300]
    own = np.linalg.lstsq(few.drop("y").to_numpy(), few["y"].to_numpy())[0]
    results = run_network(tables | {"b": pl.concat([few, drawn(1200, own)])}, **QUICK)
    assert [(flag["site"], flag["kind"]) for flag in results["flags"]] == [("b", "row-count")]


def test_rows_made_to_match_the_other_sites_are_flagged_as_too_alike():
    random, weights = np.random.default_rng(0), np.linspace(-0.5, 0.5, 60)
    x = random.normal(size=(4, 1500, 60))
    y = x @ weights + random.normal(size=(4, 1500))
    theirs = np.linalg.lstsq(np.vstack(x[[0, 2, 3]]), y[[0, 2, 3]].ravel())[0]
    # Real residuals, about the others' fit in place of its own.
    y[1] += x[1] @ (theirs - np.linalg.lstsq(x[1], y[1])[0])
    tables = {site: pl.DataFrame(x[i]).with_columns(y=y[i]) for i, site in enumerate("abcd")}
    (flag,) = run_network(tables, **QUICK)["flags"]
    assert flag["site"] == "b" and "more like the other sites'" in flag["detail"]


def test_no_real_country_or_hospital_is_flagged_for_its_rows():
    stroke = real_data("stroke") / "twelve_countries.csv"
    real_data("heart")
    for tables, options in (
        (stroke, STROKE_OPTIONS),
        (heart(), {"accept": ["constant-column:chol", "stand-in:chol"]}),
    ):
        results = run_network(tables, **QUICK | options)
        assert not {own["kind"] for own in results["flags"]} & {"copied-rows", "row-count"}
        assert {own["near_copies"] for own in results["valuation"]["sites"].values()} == {0}


@pytest.mark.parametrize("leaked", [0.4, 0.7])
def test_nor_does_a_leak_into_a_column_that_truly_predicts(leaked):
    columns = "age", "education", "sex", "hours-per-week", "capital-gain", "marital-status", "y"
    tables = {site: own.select(columns) for site, own in dealt("Adult", rows=4000).items()}

    def leak(table, random):
        chosen = (table["y"] == table["y"].max()) & pl.Series(random.random(len(table)) < leaked)
        gains = pl.Series("capital-gain", random.integers(7000, 15_000, len(table)))
        return table.with_columns(
            gains.cast(table[gains.name].dtype).zip_with(chosen, table[gains.name])
        )

    found = edited(tables, leak)["valuation"]["sites"]["b"]
    assert found["relative"] > 1.3 and found["worth"] < 1.05
