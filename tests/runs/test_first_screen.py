"""The three questions that the report and the terminal answer first, and in what order."""

import polars as pl
import pytest
from helpers import run_network, sites, table, values

from fedmerit.cli.summaries import show_results
from fedmerit.runs.report import wording
from fedmerit.runs.report.page import render
from fedmerit.runs.study.settings import Fault

QUESTIONS = ["Is the model good?", "Who is owed what?", "What needs attention?"]
STUDY = {"label": "outcome", "model": "glm"}


@pytest.fixture(scope="module")
def faulty():
    return run_network(
        sites((2000, 1000, 1000)), **STUDY, plant="c=label-noise:0.3", pool=1000, currency="EUR"
    )


@pytest.fixture(scope="module")
def noise():
    tables = {s: rows.with_columns(pl.col("outcome").shuffle(1)) for s, rows in sites().items()}
    return run_network(tables, **STUDY)


def shown(browser, results):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_content(render(dict(results)).decode())
    return page


def require_first_screen(page):
    tops = [page.get_by_text(question).bounding_box()["y"] for question in QUESTIONS]
    assert tops == sorted(tops) and page.locator("#decision").bounding_box()["y"] < tops[0]
    assert page.locator("#sites tbody tr").last.bounding_box()["y"] < 800


def flagged(results, *flags):
    details = {flag["kind"]: flag["detail"] for flag in results["flags"]}
    found = [{"site": s, "kind": k, "detail": details.get(k, "Evidence.")} for s, k in flags]
    return {**results, "flags": found}


def test_rows_stand_beside_merit_and_money(browser, faulty):
    page = shown(browser, faulty)
    require_first_screen(page)
    assert page.locator("#sites .of-rows span").all_text_contents() == ["50.0%", "25.0%", "25.0%"]
    merit = values(faulty, "aumann-shapley", "share")
    assert page.locator("#sites .share b").all_text_contents() == [f"{merit[s]:.1%}" for s in "abc"]
    bar, rows = (page.locator(f"#sites .track {tag}").first.bounding_box() for tag in "is")
    assert bar["width"] / rows["width"] == pytest.approx(merit["a"] / 0.5, rel=0.02)
    assert faulty["payouts"]["a"] in page.locator("#sites").inner_text()
    assert "Payout (EUR)" in page.locator("#sites thead").inner_text()


def test_the_terminal_follows_the_same_order(faulty, capsys):
    show_results(faulty)
    said = capsys.readouterr().out
    marks = [
        QUESTIONS[0],
        "AUROC",
        QUESTIONS[1],
        "Share of rows",
        "Payout",
        QUESTIONS[2],
        "Careful",
    ]
    places = [said.index(mark) for mark in marks]
    assert places == sorted(places)


def test_a_site_that_differs_gets_one_item_and_is_not_called_harmful(browser, faulty):
    assert {"differs", "label-noise"} <= {f["kind"] for f in faulty["flags"] if f["site"] == "c"}
    results = flagged(faulty, ("c", "label-noise"), ("c", "differs"))
    (item,) = (item for item in wording.attention(results) if item.headline)
    assert item.headline == "'c' differs from the others." and item.tone == "mild"
    assert "as strongly as" in item.detail and "its own model" in item.detail
    assert shown(browser, results).locator("#sites .tag").all_text_contents() == ["differs"]


def test_a_harmful_site_comes_first_with_all_its_evidence(faulty):
    results = flagged(faulty, ("b", "differs"), ("c", "harmful"), ("c", "differs"))
    first, second = (item for item in wording.attention(results) if item.headline)
    assert (first.headline, first.tone) == ("'c' harms the model.", "grave")
    assert "as strongly as" in first.detail and "not show" not in first.detail
    assert second.headline.startswith("'b' differs") and "does not show harm" in second.detail


def test_noise_is_not_drawn_as_a_finding(browser, noise, capsys):
    assert not noise["valuation"]["measurable"]
    page = shown(browser, noise)
    assert page.locator("#owed .doubt").inner_text().startswith("Merit cannot be measured.")
    assert page.locator(".track, .share, #peers, #measures b").count() == 0
    assert page.locator("#sites tbody th").all_inner_texts() == ["a", "b", "c"]
    show_results(noise)
    said = capsys.readouterr().out
    assert said.count("Merit cannot be measured") == 1 and "Share of merit" not in said
    assert next(wording.cautions(noise)).startswith("Merit cannot be measured")


def test_the_value_of_rows_is_explained_and_has_no_history(browser, faulty):
    page = shown(browser, faulty)
    assert page.get_by_text("lets all sites' rows in together").count() == 1
    assert "Aumann-Shapley value (paid on)\tShapley value" in page.locator("#measures").inner_text()
    assert not [
        title for title in page.locator("figcaption").all_inner_texts() if "Aumann" in title
    ]


def test_hundreds_of_sites_and_flags_leave_the_first_screen_as_it_is(browser):
    rows = table(6000, 0).with_columns(site=pl.int_range(6000) % 120)
    results = run_network(rows, **STUDY, site_column="site", measure="aumann-shapley", pool=1000)
    results = flagged(results, *((str(s), "label-noise") for s in range(30)))
    page = shown(browser, results)
    require_first_screen(page)
    assert page.locator("#decision li b").first.inner_text() == "30 sites differ from the others."
    paid = page.locator("#sites td > b").all_text_contents()
    assert len(paid) == 7 and sum(map(float, paid)) == pytest.approx(1000, abs=1e-6)
    assert page.locator("#all-sites tbody tr").count() == 120
    assert page.evaluate("document.documentElement.scrollHeight") < 8000


def test_each_planted_fault_is_described_in_its_own_words():
    kinds = Fault.model_fields["kind"].annotation.__args__
    plant = [f"a={kind}{':0.2' * kind.endswith('noise')}" for kind in kinds]
    said = list(wording.planted({"settings": {"plant": plant}}))
    assert len(set(said)) == len(kinds) and sum("Noise of" in line for line in said) == 1


def test_an_interval_that_says_nothing_is_left_out(browser, faulty):
    vague = faulty["sites"] | {"b": faulty["sites"]["b"] | {"gain_margin": 1.284}}
    shown_rows = (
        shown(browser, {**faulty, "sites": vague}).locator("#sites tbody tr").all_inner_texts()
    )
    assert ["too few rows to tell" in row for row in shown_rows] == [False, True, False]
    assert "1.284" not in "".join(shown_rows)


def test_a_site_has_one_verdict(browser, faulty):
    assert faulty["valuation"]["sites"]["b"]["standing"] == "typical"
    results = flagged(faulty, ("b", "harmful"))
    assert (
        "Within noise" not in shown(browser, results).locator("#worth tbody tr").nth(1).inner_text()
    )
    detail = "A model without 'b' was not clearly better."
    tried = {"kind": "harmful-kept", "detail": detail, "caution": False, "site": None}
    said = shown(browser, results | {"warnings": [tried]}).inner_text("main")
    assert "'b' may harm the model" in said and "'b' harms" not in said
