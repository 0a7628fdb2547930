"""The first step asks for the outcome, and a stop is settled where it is shown."""

import polars as pl
from helpers import ROOT
from pages import choose_files, press, text


def tables(case, **columns):
    paths = sorted((ROOT / "tests" / "cases" / case).iterdir())
    return {path.stem: pl.read_csv(path).with_columns(**columns) for path in paths}


def choose(page, label, value):
    with page.expect_navigation():
        page.get_by_label(label, exact=True).select_option(label=value)


def test_the_first_step_asks_for_the_outcome(page):
    arm = pl.col("outcome").replace_strict({1: "approved", 0: "denied"})
    choose_files(page, "Choose files", tables("clean", outcome=arm))
    choose(page, "Column to predict", "outcome")
    assert not page.locator("[name=positive]:checked").count()
    press(page, "Continue")
    assert "do not show which is the outcome" in page.inner_text("#question")
    with page.expect_navigation():
        page.get_by_role("radio", name="approved").check()
    assert "whether 'outcome' is 'approved' rather than 'denied'" in page.inner_text("#question")
    # The answer was about the other column.
    choose(page, "Column to predict", "smoker")
    assert "whether 'smoker' is '1' rather than '0'" in page.inner_text("#question")


def test_missing_times_stop_the_study_until_the_second_column_is_chosen(page):
    choose_files(page, "Choose files", tables("two-time-columns"))
    choose(page, "Column to predict", "event")
    choose(page, "Follow-up time", "days_to_death")
    assert "depends on its outcome" in page.inner_text("#question")
    choose(page, "Where that time is empty", "days_to_last_followup")
    press(page, "Continue")
    press(page, "Continue")
    press(page, "Start the run")
    report = page.request.get(page.get_by_role("link", name="report").first.evaluate("a => a.href"))
    assert "<b>1.055</b>" in report.text() and "<b>2.27</b>" in report.text()


def test_a_stop_is_accepted_by_its_button(visitor):
    files = {f"{site}.csv": own for site, own in tables("clean").items()}
    study = visitor.begin(
        files | {"south.csv": files["south.csv"].with_columns(pl.col("age") * 12)}
    )
    assert 'value="accept units:age"' in visitor.get(f"{study}/files").text
    refused = visitor.post(f"{study}/choices", label="outcome", model="glm")
    assert 'value="accept units:age"' in refused.text
    assert "Start the run" not in text(visitor.get(f"{study}/review"))
    said = text(visitor.post(f"{study}/choices", model="glm", apply="accept units:age"))
    assert "Start the run" in said and "but was accepted" in said


def test_a_stand_in_is_made_missing_by_its_button(visitor):
    age = pl.when(pl.int_range(pl.len()) % 9 == 0).then(999).otherwise("age")
    study = visitor.begin({f"{site}.csv": own for site, own in tables("clean", age=age).items()})
    assert 'value="missing age=999"' in visitor.get(f"{study}/files").text
    assert "No disagreement" in text(visitor.post(f"{study}/files", apply="missing age=999"))
