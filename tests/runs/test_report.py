"""The report, in a real browser."""

import csv

import polars as pl
import pytest
from helpers import ALL_MEASURES, run_network, sites, values

import fedmerit

NAMES = ["<script>", "=1+1", "</style><img src=x onerror=alert(1)> $\\frac{$ {{ 7*7 }}", "W" * 80]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    tables = {
        name: frame.rename({"outcome": "<i>y</i>"}).with_columns(
            pl.col("<i>y</i>").replace("yes", "@SUM(A1)"), pl.lit(1).alias("<svg onload=alert(2)>")
        )
        for name, frame in zip(NAMES, sites((150,) * 4).values(), strict=True)
    }
    options = {"measure": ALL_MEASURES, "plant": ["=1+1=free-rider"], "rounds": 4, "pool": 1000000}
    options["leave_site_out"] = True
    return run_network(tables, label="<i>y</i>", out=tmp_path_factory.mktemp("run"), **options)


@pytest.mark.parametrize("width", [1280, 375])
def test_names_stay_text_and_the_page_fits(browser, hostile, width):
    page, events = browser.new_page(viewport={"width": width, "height": 800}), []
    for event in ("request", "dialog", "pageerror", "console"):
        page.on(event, lambda detail: events.append(detail))
    page.goto((hostile.folder / "report.html").as_uri())
    assert len(events) == 1, "only the page itself may load"
    assert page.locator("script, img, [onload], [onerror]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    shares = values(hostile, field="share")
    order = sorted(NAMES, key=values(hostile).get, reverse=True)
    assert page.locator("#sites tbody th bdi").all_text_contents() == order
    assert page.locator("#sites .share b").all_text_contents() == [
        f"{shares[s]:.1%}" for s in order
    ]
    # Two of learning, two of calibration and two of thresholds.
    assert page.locator("figure svg").count() == 6 + len(ALL_MEASURES)
    assert page.locator("#peers td").count() == 16
    careful = page.inner_text("#decision") + page.inner_text("#attention")
    assert "'=1+1' is flagged" in careful
    assert "<svg onload=alert(2)>" in careful


def test_a_statement_is_one_printed_page_of_plain_text(browser, hostile):
    for path, site in zip(
        sorted((hostile.folder / "statements").iterdir()), sorted(NAMES), strict=True
    ):
        page = browser.new_page(viewport={"width": 375, "height": 800})
        page.goto(path.as_uri())
        assert page.locator("h1 bdi").text_content() == site
        assert page.locator(".amount").text_content().replace(",", "") == hostile["payouts"][site]
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert b"/Count 1\n" in page.pdf(format="A4")


def test_no_csv_cell_is_a_formula(hostile, tmp_path):
    with (hostile.folder / "contributions.csv").open() as file:
        assert "'=1+1" in {row["site"] for row in csv.DictReader(file)}
    fedmerit.predict(hostile.folder, sites()["a"], out=tmp_path / "out.csv")
    assert set(pl.read_csv(tmp_path / "out.csv")["prediction"]) == {"no", "'@SUM(A1)"}
