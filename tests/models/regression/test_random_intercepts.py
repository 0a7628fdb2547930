"""Random intercepts by site, against lme4. tests/fixtures/r has the script that made its figures."""

import json

import numpy as np
import polars as pl
import pytest
from cohorts import MIXED_SIZES, cohorts, column, fitted
from helpers import ROOT, already_read, warnings_of
from scipy.special import logit

import fedmerit
from fedmerit import InputError
from fedmerit.data.encoding import encode
from fedmerit.models.glm.mixed import laplace_sums
from fedmerit.models.registry import build_model
from fedmerit.models.stored import StoredSchema

pytestmark = pytest.mark.filterwarnings("ignore")
LME4 = json.loads((ROOT / "tests/fixtures/r/references.json").read_text())
STUDIES = {"apart": cohorts(MIXED_SIZES, spread=0.6), "alike": cohorts(MIXED_SIZES, seed=1)}
TERMS = "I(age - 60) + I(dose - 5) + sex"


@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.parametrize("kind", ["linear", "logistic", "poisson"])
def test_it_agrees_with_lme4(kind, study):
    formula = TERMS + " + offset(log(years))" * (kind == "poisson")
    results, expected = (
        fitted(STUDIES[study], kind, formula, site_effects="random"),
        LME4[study][kind],
    )
    assert list(column(results, "estimate").values()) == pytest.approx(
        expected["estimate"], abs=1e-4
    )
    # lme4 takes its Hessian by finite differences.
    assert list(column(results, "se").values()) == pytest.approx(expected["se"], abs=2e-4)
    found = results["random_effects"]
    assert found["sd"] == pytest.approx(expected["sd"], abs=1e-4)
    assert [own["estimate"] for own in found["sites"].values()] == pytest.approx(
        expected["sites"], abs=1e-4
    )
    halves = [(own["high"] - own["low"]) / 2 / 1.959964 for own in found["sites"].values()]
    assert halves == pytest.approx(expected["sites_se"], abs=1e-4)


def test_a_row_gets_its_sites_intercept_and_a_new_site_the_typical_one(tmp_path):
    results = fitted(STUDIES["apart"], "logistic", site_effects="random", out=tmp_path / "run")
    rows, own = STUDIES["apart"]["s2"].head(2), results["random_effects"]["sites"]["s2"]["estimate"]

    def logits(table, **options):
        return logit(fedmerit.predict(tmp_path / "run", table, **options)["score"].to_numpy())

    assert logits(rows, site="s2") - logits(rows) == pytest.approx([own, own])
    assert logits(rows.with_columns(site=pl.Series(["s2", "new"]))) - logits(rows) == pytest.approx(
        [own, 0]
    )
    cards = []
    for site in (None, "s2"):
        fedmerit.export(tmp_path / "run", out=tmp_path / f"{site}.csv", site=site)
        cards.append(pl.read_csv(tmp_path / f"{site}.csv")["points"][0])
    assert np.diff(cards) == pytest.approx(own)
    assert "Differences between the sites" in (tmp_path / "run/report.html").read_text()


def test_a_site_of_two_people_has_no_intercept_of_its_own():
    tables = STUDIES["apart"] | {"tiny": cohorts([2], seed=5)["s0"]}
    results = fitted(tables, "linear", site_effects="random")
    assert results["random_effects"]["sites"].keys() == STUDIES["apart"].keys()
    assert results["fit"]["rows"] == sum(MIXED_SIZES) + 2


def test_three_sites_draw_a_caution():
    assert warnings_of(fitted(cohorts(), "linear", site_effects="random"), "few-sites")


@pytest.mark.parametrize(
    "options", [{"weights": "w"}, {"cluster": "site"}, {"label": "stage"}, {"set": "penalty=1"}]
)
def test_what_it_cannot_do_is_refused(options):
    with pytest.raises(InputError, match="--site-effects random"):
        fitted(cohorts(), "logistic", site_effects="random", **options)


@pytest.mark.parametrize("kind", ["linear", "logistic", "poisson"])
def test_the_derivatives_are_those_of_the_approximation(kind, tmp_path):
    fitted(cohorts(), kind, out=tmp_path)
    stored = StoredSchema.model_validate_json((tmp_path / "schema.json").read_text())
    model = build_model(stored.model, stored.table)
    rows = encode(already_read(cohorts([60]))["s0"], stored.table, dtype=float)
    point = np.random.default_rng(0).normal(0.2, 0.2, model.parameters + 1)

    def at(own):
        return laplace_sums(model, rows, own[:-1], own[-1])[0]

    for place, step in enumerate(1e-5 * np.eye(len(point))):
        above, below = at(point + step), at(point - step)
        assert (above.loss - below.loss)[0] / 2e-5 == pytest.approx(
            at(point).gradient[0, place], rel=1e-6
        )
        assert (above.gradient - below.gradient)[0] / 2e-5 == pytest.approx(
            at(point).hessian[0, place], rel=1e-5, abs=1e-6
        )
