"""Before a run, in a real browser: nothing typed is lost, and the review is whole and true."""

import re
import tomllib

import polars as pl
import pytest
from helpers import patients, people
from pages import choose_files, chosen, fill, finished, press, running_app, statement, tab

import fedmerit
from fedmerit.runs.study.titles import title
from fedmerit.web.analyst.fields import FIELDS

TABLES = {"north": people(400, 0), "south": people(300, 1)}
VISITS = {
    site: own.with_columns(patient_id=pl.int_range(own.height) // 2 + 1000 * place)
    for place, (site, own) in enumerate(TABLES.items())
}


def only(workspace):
    ((study, _),) = workspace.studies()
    return study


def facts(page):
    return dict(
        zip(
            *(page.locator(f"#chosen {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True
        )
    )


def at_choices(page):
    choose_files(page, "Choose files", TABLES)
    press(page, "Continue")


def test_every_field_has_a_place_that_a_link_can_reach(page):
    choose_files(page, "Choose files", {"all": TABLES["north"]})
    ids = "[...document.querySelectorAll('[id]')].map(own => own.id)"
    found = page.evaluate(ids)
    press(page, "Choices", "link")
    found += page.evaluate(ids)
    # The columns' uses share a table, two need an earlier study, and the rest real sites.
    missing = {name for name in FIELDS if name not in found and FIELDS[name].topic != "Real sites"}
    assert missing == {"numeric", "categorical", "drop", "since", "revises"} and "uses" in found


def test_the_review_shows_each_choice_and_the_files_forget_a_settled_id(page):
    choose_files(page, "Choose files", VISITS)
    assert "id that repeats" in page.inner_text("#agreement")
    press(page, "Continue")
    typed = {
        "Person column": "patient_id",
        "Share held out": "0.25",
        "Close the gap": "Equal rates of favourable decisions",
        "Seed": "7",
        "Tolerance": "0.05",
    }
    fill(page, {"Column to predict": "hired", **typed})
    page.get_by_role("checkbox", name="sex").check()
    page.get_by_role("checkbox", name="Complete rows only").check()
    press(page, "Continue")
    shown = facts(page)
    assert typed.items() <= shown.items() and shown["Complete rows only"] == "Yes"
    assert re.search(
        "Group thresholds, for regression, boosted trees.*Global constraint",
        shown["Fairness method"],
    )
    press(page, "Files", "link")
    assert "id that repeats" not in page.inner_text("#agreement")


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ({"Amount to share": "100", "At least: north": "80", "At least: south": "80"}, "floor"),
        ({"Terms": "skill + agee"}, "formula"),
        ({"Reference levels": "town=west"}, "reference"),
    ],
)
def test_what_a_run_would_refuse_does_not_pass_the_review_and_links_to_its_field(page, typed, name):
    chosen(page, TABLES, "hired", typed)
    page.get_by_role("alert").get_by_role("link", name=title(name)).first.click()
    assert (
        page.locator(":target").get_attribute("id") == name and page.locator(":target").is_visible()
    )
    press(page, "Review", "link")
    assert page.get_by_role("button", name="Start the run").count() == 0


def test_regression_with_a_follow_up_time_is_cox(page, workspace):
    tables = {"a": patients(300, 0), "b": patients(300, 1)}
    chosen(page, tables, "died", {"Follow-up time": "months"})
    assert {"Follow-up time": "months", "Model": "Survival regression"}.items() <= facts(
        page
    ).items()
    press(page, "Start the run")
    direct = fedmerit.run(tables, label="died", time="months")
    assert fedmerit.load(only(workspace).run)["coefficients"] == direct["coefficients"]


def test_names_and_codes_are_matched_one_site_at_a_time(page, workspace):
    south = TABLES["south"].with_columns(pl.col("sex").replace({"m": "X1", "f": "X2"}))
    south = south.with_columns(age=pl.when(pl.col("age") == 33).then(None).otherwise("age"))
    west = people(200, 2).write_csv(include_header=False).encode()
    messy = south.rename({"sex": "kön"}).with_columns(pl.col("age").fill_null(64))
    choose_files(page, "Choose files", {"north": TABLES["north"], "south": messy, "west": west})
    fill(page.get_by_role("group", name="west"), {"Column names": "\n".join(south.columns)})
    press(page, "Read it again")
    own = page.get_by_role("group", name="south")
    fill(own, {"The column kön is their": "sex", "Missing values": "age=64"})
    press(page, "Match them")
    fill(own, {"In sex, X1 means": "m", "In sex, X2 means": "f"})
    press(page, "Match them")
    assert page.get_by_text("that the other sites do not use").count() == 0
    press(page, "Continue")
    page.get_by_role("radio", name=re.compile("^Regression")).check()
    fill(page, {"Column to predict": "hired"})
    press(page, "Continue")
    press(page, "Start the run")
    clean = {"north": TABLES["north"], "south": south, "west": people(200, 2)}
    clean["south"] = south.with_columns(TABLES["south"]["sex"], age=messy["age"].replace(64, None))
    direct, found = (
        fedmerit.run(clean, label="hired", model="glm"),
        fedmerit.load(only(workspace).run),
    )
    assert found["missing"] == direct["missing"] and found["missing"]["sites"]["north"] == 0
    estimates = (
        {t: own["estimate"] for t, own in one["coefficients"].items()} for one in (found, direct)
    )
    assert next(estimates) == pytest.approx(next(estimates), abs=0.05)


def test_a_proposal_is_applied_with_one_button(page):
    choose_files(page, "Choose files", TABLES | {"west": people(200, 2).rename({"sex": "gender"})})
    press(page, "Apply west:gender=sex")
    assert "No disagreement" in page.inner_text("#agreement")


def test_the_review_says_what_leaves_and_epsilon_can_be_set(page, workspace):
    chosen(page, TABLES, "hired")
    assert "smallest count is 5" in page.inner_text("#leaves")
    assert "Differential privacy" not in page.inner_text("#leaves")
    press(page, "Privacy budget ε", "link")
    fill(page, {"Privacy budget ε": "8"})
    press(page, "Continue")
    assert "Epsilon is 8 at delta" in page.inner_text("#leaves")
    press(page, "Start the run")
    spent = [own["epsilon"] for own in fedmerit.load(only(workspace).run)["privacy"].values()]
    assert spent == pytest.approx([8, 8], rel=0.05)


def test_terms_outlast_an_empty_amount(page):
    typed = {"Currency": "EUR", "At most: north": "60"}
    chosen(page, TABLES, "hired", typed, tick=["By rows ?In"])
    press(page, "Start the run")
    press(page, "Share the money", "link")
    fill(page, {"Amount to share": "200"})
    press(page, "Show the amounts")
    assert "100% by rows" in (shown := page.inner_text("#preview")) and "EUR" in shown
    assert re.search(r"north at its cap\s+60.00", shown)


@pytest.mark.parametrize("scripts", [True, False])
def test_another_file_and_a_step_back_lose_nothing(browser, address, workspace, scripts):
    with browser.new_context(java_script_enabled=scripts) as context:
        page = context.new_page()
        page.goto(address)

        def send(label, name, table):
            given = {"name": name, "mimeType": "text/csv", "buffer": table.write_csv().encode()}
            with page.expect_navigation():
                page.get_by_label(label).set_input_files(given)
                if not scripts:
                    page.get_by_role("button", name="Upload").last.click()

        send("Choose files", "north.csv", TABLES["north"])
        page.get_by_text("Its name, codes").click()
        page.get_by_label("Missing values").first.fill("age=64")
        page.get_by_label("Use town as").select_option("drop")
        send("Choose files", "south.csv", TABLES["south"])
        send("Replace north", "later.csv", people(500, 3))
        page.get_by_role("button", name="Continue").click()
        page.get_by_label("Amount to share").fill("123")
        page.get_by_role("link", name="Files").click() if scripts else page.get_by_text(
            "Back"
        ).click()
        page.get_by_text("later.csv").wait_for()
    study = tomllib.loads(only(workspace).toml())
    assert (study["missing"], study["drop"], study["pool"]) == (["north:age=64"], ["town"], "123")


def test_a_second_tab_undoes_nothing_and_starts_nothing_unseen(page, workspace):
    chosen(page, TABLES, "hired")
    with page.context.new_page() as older, page.context.new_page() as newer:
        for own in (older, newer):
            own.goto(page.url.replace("review", "choices"))
        fill(newer, {"Amount to share": "500", "At most: north": "100"})
        press(newer, "Continue")
        fill(older, {"Currency": "EUR", "At least: south": "5"})
        press(older, "Continue")
        both = {
            "Amount to share": "500",
            "Currency": "EUR",
            "At most": "north 100",
            "At least": "south 5",
        }
        assert both.items() <= facts(older).items()
        press(page, "Start the run")
        assert (
            "changed in another tab" in page.inner_text("main")
            and only(workspace).state() == "draft"
        )

        press(newer, "Choices", "link")
        press(page, "Start the run")
        # Typed as if the script's own saving had not got through.
        newer.get_by_label("Currency").evaluate("own => own.value = 'CHF'")
        press(newer, "Continue")
        assert "in this copy" in newer.inner_text("main") and facts(newer)["Currency"] == "CHF"
    assert [study.state() for study, _ in workspace.studies()] == ["draft", "finished"]


def test_what_was_typed_outlasts_a_killed_app(browser, tmp_path):
    with running_app(tmp_path) as (process, address), tab(browser, address) as page:
        at_choices(page)
        with page.expect_response(lambda reply: reply.request.method == "POST"):
            fill(page, {"Name of the study": "Half typed"})
        process.kill()
    with running_app(tmp_path) as (_, address), tab(browser, address) as page:
        press(page, "Half typed", "link")


@pytest.mark.parametrize("model", ["Regression", "Boosted trees", "Neural network"])
def test_a_gap_is_closed_in_any_model_and_each_figure_is_of_the_delivered_one(
    page, workspace, model
):
    tables = {site: people(1500, seed, bias=2, lead=1) for seed, site in enumerate("ab")}
    typed = {"Close the gap": "Equal rates of favourable decisions", "Amount to share": "100"}
    finished(page, tables, "hired", typed, model, tick=["sex"])
    results = fedmerit.load(run := only(workspace).run)
    fresh = people(20_000, 9, bias=2, lead=1)
    rates = (
        fresh.hstack(fedmerit.predict(run, fresh))
        .group_by("sex")
        .agg(pl.col("prediction").eq("yes").mean())
    )
    assert (
        results["mitigation"]["before"]["gap"] > 0.5
        and rates["prediction"].max() - rates["prediction"].min() < 0.1
    )
    scored = fedmerit.evaluate(run, fresh)["metrics"]["auroc"]["value"]
    told = re.search(
        r"whose gap was closed, scores ([\d.]+)\. So its own model", statement(page, "a")
    )
    assert float(told[1]) == pytest.approx(scored, abs=0.05) and scored < 0.87
    assert "A model of its own serves 'a', 'b' better" in page.inner_text("#decision")
