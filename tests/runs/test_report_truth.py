"""On many kinds of run, the report's and statements' sentences are held against the report's own tables."""

import re
from decimal import Decimal

import polars as pl
import pytest
from helpers import parties, patients, people, sites
from pages import FLAG, faults_of

import fedmerit

BIASED = {site: people(900, seed, bias=2, lead=1) for seed, site in enumerate("abc")}
FAIR = {"label": "hired", "sensitive": "sex", "fair": "statistical-parity"}
GAPS = {
    s: own.with_columns(dose=pl.when(pl.col("age") > 30).then("dose")) for s, own in sites().items()
}
LARGE = {
    site: own.with_columns(pl.col("outcome") * 12345.6)
    for site, own in sites((400, 300, 18), "regression").items()
}
SMALL = {
    s: own.with_columns(pl.col("outcome") / 1e5) for s, own in sites(task="regression").items()
}
TERMS = {"split": "base=10,rows=30,merit=60", "cost": 5, "costs_first": True, "floor": 100}
RUNS = {
    "harmful": (sites((2000, 1000, 1000)), {"model": "glm", "plant": "c=label-noise:0.3"}),
    "kept": (
        sites((2000, 1000, 1000)),
        {"model": "glm", "plant": "c=label-noise:0.4", "harmful": "keep"},
    ),
    "fair network": (BIASED, FAIR | {"model": "mlp", "rounds": 6}),
    "fair trees": (BIASED, FAIR | {"model": "trees"}),
    "trees with gaps": (GAPS, {"model": "trees"}),
    "large amounts": (LARGE, {"model": "glm", "pool": 9_000_000, **TERMS}),
    "small numbers": (
        SMALL,
        {"model": "glm", "site_effects": "random", "formula": "age * ward + dose"},
    ),
    "classes": (sites(task="multiclass"), {"model": "glm", "sensitive": "ward", "advice": "all"}),
    "survival": (
        {site: patients(300, seed) for seed, site in enumerate("abc")},
        {
            "label": "died",
            "time": "months",
            "sensitive": "sex",
            "horizon": 12,
            "leave_site_out": True,
        },
    ),
    "private": (sites((600, 600, 600)), {"model": "glm", "epsilon": 4}),
    "vertical": (parties(200), {"vertical": True, "id": "id", "rounds": 3}),
}


@pytest.fixture(scope="module", params=RUNS)
def run(request, tmp_path_factory):
    tables, options = RUNS[request.param]
    out = tmp_path_factory.mktemp("run") / "out"
    return fedmerit.run(tables, out=out, **{"label": "outcome", "pool": 900} | options)


@pytest.fixture
def page(browser, run):
    with browser.new_page(viewport={"width": 1280, "height": 800}) as found:
        found.set_content((run.folder / "report.html").read_text())
        yield found


def table(page, name):
    """By row and heading."""
    head = [" ".join(own.split()) for own in page.locator(f"#{name} thead th").all_inner_texts()]
    cells = (
        row.locator("> *").all_inner_texts() for row in page.locator(f"#{name} tbody tr").all()
    )
    return {own[0].split()[0]: dict(zip(head, map(str.strip, own), strict=True)) for own in cells}


def statement(run, site):
    (path,) = (run.folder / "statements").glob(f"*-{site}.html")
    return " ".join(path.read_text().split())


def test_gains_are_the_differences_beside_them_and_every_verdict_follows_from_those(page, run):
    text, verdicts = page.inner_text("main"), {}
    for site, own in table(page, "sites").items():
        assert f'class="amount">{own["Payout"]}<' in statement(run, site)
        if "Gain" not in own or own["Alone"] == "undefined":
            continue
        assert f"alone scores {own['Alone']}" in (said := statement(run, site))
        assert re.search(rf"scores {own['Together']}\. ", said)
        verdicts[site] = 0
        if own["Gain"] != "too few rows to tell":
            gain, _, margin = own["Gain"].partition(" ± ")
            assert Decimal(gain) == Decimal(own["Together"]) - Decimal(own["Alone"])
            assert float(margin or 0) < 1 or abs(float(gain)) > float(margin)
            if margin and abs(Decimal(gain)) > Decimal(margin):
                verdicts[site] = 1 if float(gain) > 0 else -1
                assert gain[1:] in said
        assert verdicts[site] == ("So it gains" in said) - ("serves it better" in said)
    if counted := re.search(r"(?:All|(\d+) of) (\d+) sites score clearly better with", text):
        assert int(counted[1] or counted[2]) == list(verdicts.values()).count(1)
    assert (-1 in verdicts.values()) == ("better alone" in text)
    for own in table(page, "performance").values():
        assert Decimal(own["Together less pooled"]) == Decimal(own["Together"]) - Decimal(
            own["Pooled rows"]
        )


def test_the_sites_scores_average_to_that_of_the_delivered_model(run):
    judged = {
        s: own
        for s, own in run["sites"].items()
        if s not in run.get("left_out", {}).get("sites", ())
    }
    scores = [(own["utility"], own["rows_validation"]) for own in judged.values() if own["utility"]]
    mean = sum(score * rows for score, rows in scores) / sum(rows for _, rows in scores)
    assert mean == pytest.approx(run["model"]["utility"], abs=1e-6)


def test_each_fact_has_one_value_and_one_name(page, run):
    text = page.inner_text("main")
    slopes = {
        own.split()[0] for own in page.locator("#calibration-table td:last-child").all_inner_texts()
    }
    for said in (text, *(statement(run, site) for site in run["sites"])):
        assert set(re.findall(r"calibration slope (?:is |of )?(-?[\d.]*\d)", said)) <= slopes
    for site in run["sites"]:
        told = re.findall(r"pattern (\d+%) as strongly", statement(run, site))
        if any(flag["site"] == site and flag["kind"] == "differs" for flag in run["flags"]):
            assert all(f"pattern {ratio} as strongly" in text for ratio in told)
        assert "digest" not in statement(run, site).lower()
    for site, own in table(page, "worth").items():
        assert not (f"'{site}' harms the model" in text and "Within noise" in own["Why"])
    assert "does not apply" not in text
    if run["settings"]["model"] == "trees":
        assert "filled" not in text and ("each split" in text) == ("missing" in run)


def test_the_decision_comes_first_and_no_page_has_a_fault(page, run):
    assert page.locator("section").first.get_attribute("id") == "decision"
    harmful = [flag["site"] for flag in run["flags"] if flag["kind"] == "harmful"]
    assert all(f"Check '{site}' before paying" in page.inner_text("#decision") for site in harmful)
    assert faults_of(page) == []
    assert not any(FLAG.search(path.read_text()) for path in run.folder.glob("paper/*.txt"))
    page.set_viewport_size({"width": 360, "height": 800})
    assert faults_of(page) == []
    for site in run["sites"]:
        page.set_content(statement(run, site))
        assert faults_of(page) == []
