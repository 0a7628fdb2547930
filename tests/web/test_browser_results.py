"""After a run, in a real browser: payments, statements, accounts, the model and a bad site."""

import re
import zipfile

import docx
import edits
import numpy as np
import polars as pl
import pytest
from helpers import people
from pages import choose_files, downloaded, fill, finished, press, rows, statement
from problems import sample

import fedmerit

TABLES = {"north": people(500, 0), "south": people(300, 1), "東京": people(200, 2)}
PAID = {"Amount to share": "1000", "Currency": "EUR", "Name of the study": "Hiring"}


def latest(workspace):
    return workspace.studies()[0][0].run


def by_rows(page, entries=()):
    finished(page, TABLES, "hired", PAID | dict(entries), tick=["By rows ?In"])


def record(page, entries):
    press(page, "Change the terms", "link")
    fill(page, entries)
    press(page, "Show the amounts")
    press(page, "Record this payment")


def test_a_copy_keeps_the_terms_of_the_last_payment(page, workspace):
    finished(page, TABLES, "hired", PAID)
    press(page, "Change the terms", "link")
    page.get_by_role("radio", name="By rows In").check()
    fill(page, {"At most: north": "400", "At least: 東京": "280"})
    press(page, "Show the amounts")
    press(page, "Record this payment")
    original = page.url
    for step in ("Change a copy", "Continue", "Continue"):
        press(page, step)
    assert "take the place of the earlier" in page.inner_text("#revising")
    press(page, "Start the run")
    assert re.search(
        "Number 3 for this period.* Less payment 2 .* Now due 0.00", statement(page, "north")
    )
    due = {"north": "400.00", "south": "320.00", "東京": "280.00"}
    assert len(workspace.studies()) == 2 and fedmerit.load(latest(workspace))["payouts"] == due
    press(page, "Accounts", "link")
    assert "Over 1 period the sites earned 1,000.00 EUR" in page.inner_text("#account")
    assert len(rows(page, "#history")) == 3
    page.goto(original)
    assert "Do not pay by this study" in page.inner_text("#revised")


def test_only_the_terms_that_were_shown_are_recorded_and_only_if_new(page, workspace):
    by_rows(page)
    press(page, "Change the terms", "link")
    press(page, "Show the amounts")
    assert "nothing to record" in page.inner_text("#preview")
    assert page.get_by_role("button", name="Record").count() == 0
    fill(page, {"Amount to share": "2000"})
    press(page, "Show the amounts")
    fill(page, {"Amount to share": "3000"})
    press(page, "Record this payment")
    assert (
        "Nothing was recorded" in page.inner_text("main") and "1,500.00" in rows(page, "#tried")[0]
    )
    assert fedmerit.load(latest(workspace))["payment"]["number"] == 1
    press(page, "Results", "link")
    press(page, "Payment", "link")
    press(page, "Record this payment")
    assert fedmerit.load(latest(workspace))["payouts"]["north"] == "1500.00"


def test_a_statement_says_what_it_is_for_what_came_before_and_what_is_due(page, workspace):
    by_rows(page, {"Name of the period": "2026 Q1"})
    assert downloaded(page, "the statement of 東京").suggested_filename == "3-東京.html"
    assert re.search(
        r"Study Hiring: .* Period 2026 Q1: .* 200.00 EUR is due", statement(page, "東京")
    )
    record(page, {"At most: north": "400"})
    said = statement(page, "東京")
    assert re.search(
        r"240.00 EUR is its revised total.* Less payment 1 .* 200.00 Now due 40.00 EUR", said
    )
    assert "now due back 100.00 EUR" in statement(page, "north")
    reference = re.search(r"Reference (\w{64})", said)[1]
    shown = page.inner_text("main")
    assert f"reference {reference}" in shown and "digest" not in said.lower()
    assert re.search(r"digest is (\w{64})", shown)[1] == fedmerit.verify(
        latest(workspace), digest=reference
    )
    record(page, {"Currency": ""})
    assert "EUR" not in statement(page, "south") and "EUR" not in page.inner_text("#owed")


def test_from_files_to_a_table_a_model_and_two_periods_totals(page, workspace):
    by_rows(page, {"Name of the period": "Spring"})
    paper = docx.Document(downloaded(page, "as a Word file").path().open("rb"))
    assert any("skill" in cell.text for table in paper.tables for cell in table.columns[0].cells)

    press(page, "Use the model", "link")
    folder = workspace.path.parent / "model"
    zipfile.ZipFile(downloaded(page, "The model, for fedmerit").path()).extractall(folder)
    assert "skill" in downloaded(page, "A scorecard").path().read_text()
    new = people(40, 5).drop("hired").with_row_index("case")
    choose_files(page, "Choose a file", {"new": new.rename({"skill": "talent"})})
    assert "needs the columns 'skill'" in page.get_by_role("alert").inner_text()
    fill(page, {"Rename columns": "talent=skill", "Id column": "case"})
    press(page, "Apply these settings")
    scored = pl.read_csv(downloaded(page, "Download the predictions").path())
    assert scored["case"].to_list() == list(range(40))
    assert scored["score"].to_list() == pytest.approx(
        fedmerit.predict(folder, new)["score"].to_list()
    )

    press(page, "Results", "link")
    press(page, "Begin the next period")
    press(page, "Review", "link")
    assert "no row is new" in page.get_by_role("alert").inner_text()
    press(page, "Files", "link")
    choose_files(page, "Replace south", {"s": pl.concat([TABLES["south"], people(200, 7)])})
    press(page, "Continue")
    fill(page, {"Name of the period": "Summer", "Amount to share": "500"})
    press(page, "Continue")
    press(page, "Start the run")
    assert "Summer: the rows that are new since Spring" in statement(page, "south")
    record(page, {"Amount to share": "600"})

    press(page, "Accounts", "link")
    fill(page, {"Sent to south": "300", "Name of the period: Hiring, Spring": "Opening"})
    press(page, "Add up again")
    assert rows(page, "#balances")[1] == "south 900.00 300.00 600.00"
    assert page.locator("#amounts thead bdi").all_inner_texts() == ["Opening", "Summer"]
    history = [re.match(r"(.*?) 20.*? (\S+) EUR", row).groups() for row in rows(page, "#history")]
    assert history == [
        ("Opening, number 1", "1,000.00"),
        ("Summer, number 1 revised", "500.00"),
        ("Summer, number 2", "600.00"),
    ]
    assert (
        "account.csv" in zipfile.ZipFile(downloaded(page, "Download the account").path()).namelist()
    )


@pytest.mark.parametrize("way", ["without", "corrected", "of one file"])
def test_a_bad_site_is_named_first_and_dealt_with_in_one_step(page, workspace, way):
    sound = {site: sample("Number", 3000, 0)[place::3] for place, site in enumerate("abc")}
    tables = sound | {"b": edits.with_wrong_labels(sound["b"], np.random.default_rng(0), 1)}
    if way == "of one file":
        whole = pl.concat(
            own.with_columns(pl.lit(site).alias("the site")) for site, own in tables.items()
        )
        choose_files(page, "Choose files", {"all": whole})
        fill(page, {"Site column": "the site"})
        press(page, "Continue")
        page.get_by_role("radio", name=re.compile("^Regression")).check()
        fill(page, {"Column to predict": "y", "Amount to share": "900"})
        press(page, "Continue")
        press(page, "Start the run")
    else:
        finished(page, tables, "y", {"Amount to share": "900"})
    said = page.inner_text("#decision")
    assert said.startswith("Check 'b' before paying. As it stands, it gets nothing of 900.00.")
    assert "'b' harms the model" in said and "Ask it to check its labels" in said
    assert page.locator("#decision").bounding_box()["y"] < page.locator("#owed").bounding_box()["y"]
    if way == "corrected":
        press(page, "Use the model", "link")
        assert (
            len(zipfile.ZipFile(downloaded(page, "The model of all sites").path()).namelist()) == 2
        )
        press(page, "Results", "link")
        choose_files(page, "corrected file for b", {"mended": sound["b"]})
    else:
        press(page, "Run again without b")
    results = fedmerit.load(latest(workspace))
    assert list(results["sites"]) == ([*"abc"] if way == "corrected" else [*"ac"])
    press(page, "Review", "link")
    assert "Revises the payment of" in page.inner_text("#chosen")
    assert results["flags"] == [] and results["payment"]["paid"] == "900.00"
    press(page, "Accounts", "link")
    assert "Over 1 period the sites earned 900.00" in page.inner_text("#account")
