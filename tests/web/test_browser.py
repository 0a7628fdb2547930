"""The real command, in a real browser."""

import re

import polars as pl
import pytest
from deployment import wait_until
from helpers import command, people
from pages import press, running_app, tab

import fedmerit
from fedmerit.runs.ledger.manifest import read_manifest
from fedmerit.web.analyst import jobs

TABLES = {
    site: people(rows, rows)
    for site, rows in {"north": 400, "south": 300, "east": 200, "west": 100}.items()
}
DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, text] of Object.entries(files)) dataTransfer.items.add(new File([text], name));
    document.querySelector(".drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "studies"
    for study in (tmp_path / "studies").glob("2*"):
        jobs.stop(study)


def drop(page, files):
    with page.expect_navigation():
        page.evaluate(DROP, files)


def test_four_files_become_a_statement_although_one_was_bad(browser, folder, tmp_path):
    in_months = TABLES["east"].with_columns(pl.col("age") * 12)
    TABLES["west"].write_excel(tmp_path / "mended.xlsx")
    TABLES["east"].write_parquet(tmp_path / "years.parquet")
    with running_app(folder) as (_, address), tab(browser, address, width=360) as page:
        assert "token" not in page.url
        files = {
            "north.csv": TABLES["north"].write_csv(),
            "south.csv": TABLES["south"].write_csv(separator=";", decimal_comma=True),
            "east.csv": in_months.write_csv(),
            "west.xlsx": "PK\x03\x04 cut short",
        }
        drop(page, files)
        assert (
            "'west.xlsx': it is not a readable workbook" in page.get_by_role("alert").inner_text()
        )
        assert "separator: semicolon" in page.inner_text("#files")
        with page.expect_navigation():
            page.get_by_label("Replace west").set_input_files(tmp_path / "mended.xlsx")
        assert "'age' may be in different units" in page.inner_text("#agreement")
        with page.expect_navigation():
            page.get_by_label("Replace east").set_input_files(tmp_path / "years.parquet")
        assert "No disagreement" in page.inner_text("#agreement")
        press(page, "Continue")

        page.get_by_label("Column to predict").select_option("hired")
        page.get_by_role("radio", name="Regression Easy").press("Space")
        page.get_by_role("checkbox", name="sex").press("Space")
        page.get_by_label("Amount to share").fill("10000")
        page.get_by_label("Currency").fill("EUR")
        press(page, "Continue")
        assert "4 sites with 1,000 rows" in page.inner_text("main")
        press(page, "Start the run")

        page.get_by_role("heading", name="Who is owed what?").wait_for()
        direct = fedmerit.run(TABLES, label="hired", model="glm", pool="10000")
        for site, amount in direct["payouts"].items():
            assert f"{float(amount):,.2f}" in page.get_by_role("row", name=site).inner_text()
        press(page, "Change the terms", "link")
        page.get_by_role("radio", name="By rows In proportion").press("Space")
        press(page, "Show the amounts")
        press(page, "Record this payment")
        with page.expect_download() as download:
            page.get_by_role("link", name="the statement of south").press("Enter")
        assert download.value.suggested_filename == "3-south.html"
        assert 'class="amount">3,000.00<' in download.value.path().read_text()
        press(page, "Read the full report", "link")
        assert "3,000.00" in page.inner_text("#payouts")
    fedmerit.verify(run := next(folder.glob("*/run")))
    assert read_manifest(run).inputs["west"].file == "mended.xlsx"


def test_a_run_outlives_the_tab_and_the_app_and_stops_and_resumes(browser, folder):
    def rounds():
        return (study / "run" / "ledger.jsonl").read_bytes().count(b'"number":')

    with running_app(folder) as (process, address):
        with tab(browser, address) as page:
            drop(page, {f"{site}.csv": TABLES[site].write_csv() for site in ("east", "west")})
            press(page, "Continue")
            page.get_by_label("Column to predict").select_option("hired")
            page.get_by_role("radio", name="Neural network").check()
            page.get_by_text("Training", exact=True).click()
            page.get_by_label("Rounds", exact=True).fill("9000")
            press(page, "Continue")
            press(page, "Start the run")
        assert "already open" in command("ui", folder, "--no-browser", code=2)
        process.kill()
    (study,) = folder.glob("2*")

    with running_app(folder) as (_, address), tab(browser, address) as page:
        assert "Running" in page.inner_text("#studies")
        press(page, "Predicting hired", "link")
        page.get_by_text(re.compile(r"[1-9]\d* of at most 9,000, up to about .* left")).wait_for()
        press(page, "Stop the run")
        page.get_by_role("heading", name="The run is stopped").wait_for()
        saved, before = (study / "run" / "ledger.jsonl").read_bytes(), rounds()
        press(page, "Resume")
        wait_until(lambda: rounds() > before + 1, (study / jobs.LOG).read_text)
        press(page, "Stop the run")
        page.get_by_role("heading", name="The run is stopped").wait_for()
    assert (study / "run" / "ledger.jsonl").read_bytes().startswith(saved)
    assert "Traceback" not in (study / jobs.LOG).read_text()
