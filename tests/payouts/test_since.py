"""--since: files that grow are paid for their new rows alone."""

import shutil
from pathlib import Path

import edits
import numpy as np
import polars as pl
import pytest
from helpers import command, run_network, write
from problems import sample

import fedmerit
from fedmerit import InputError
from fedmerit.runs.ledger.earlier import earlier_run

STUDY = {
    "label": "y",
    "model": "glm",
    "measure": "aumann-shapley",
    "skip_pooled": True,
    "pool": 1000,
}
ROWS = sample("Number", 40_000, 0)
FIRST = {"a": ROWS[:4000], "b": ROWS[4000:6000], "c": ROWS[6000:8000]}
NEW = {"a": ROWS[10_000:10_500], "b": ROWS[11_000:12_500]}


def grown(**more):
    """In another order, as a new export has them."""
    added = NEW | more
    joined = {
        s: pl.concat([*filter(lambda t: t is not None, (FIRST.get(s), added.get(s)))])
        for s in FIRST | added
    }
    return {site: own.sample(fraction=1, shuffle=True, seed=0) for site, own in joined.items()}


def amounts(paid):
    return {site: float(amount) for site, amount in paid["payouts"].items()}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    out = tmp_path_factory.mktemp("periods") / "q1"
    return run_network(FIRST, **STUDY, payment_date="2026-03-31", out=out).folder


@pytest.fixture(scope="module")
def second(first):
    return run_network(grown(), **STUDY, since=first, out=first.with_name("q2")).folder


def test_only_new_rows_are_paid_and_the_run_needs_the_earlier_one_no_more(second, tmp_path):
    results = fedmerit.load(second)
    assert amounts(results) == {"a": 250, "b": 750, "c": 0}
    assert {s: own["counted"] for s, own in results["payment"]["since"]["sites"].items()} == {
        "a": 500,
        "b": 1500,
        "c": 0,
    }
    a, _, c = (path.read_text() for path in sorted((second / "statements").iterdir()))
    assert "new since the run &#39;q1&#39;" in a and "(500)" in a and "It has none" in c
    moved = shutil.copytree(second, tmp_path / "elsewhere")
    fedmerit.verify(moved)
    assert str(second.parent) not in (moved / "study.json").read_text()
    assert amounts(fedmerit.pay(moved, pool=2000, split="rows=100")) == {
        "a": 500,
        "b": 1500,
        "c": 0,
    }
    assert amounts(fedmerit.pay(moved, reset=True))["c"] == 400
    fedmerit.verify(moved)


def test_new_rows_are_paid_by_their_own_quality_and_a_new_site_in_full(first):
    wrong = edits.with_wrong_labels(NEW["b"], np.random.default_rng(0), 0.7)
    paid = amounts(run_network(grown(b=wrong, d=ROWS[20_000:21_500]), **STUDY, since=first))
    assert paid == pytest.approx({"a": 250, "b": 0, "c": 0, "d": 750}, abs=10)


def test_near_copies_and_corrected_labels_of_earlier_rows_are_not_new(first):
    tables = grown(c=edits.jittered(FIRST["c"], np.random.default_rng(0)))
    tables["a"] = pl.concat([FIRST["a"].with_columns(pl.col("y") + 0.01), NEW["a"]])
    paid = amounts(run_network(tables, **STUDY, since=first))
    assert paid == pytest.approx({"a": 250, "b": 750, "c": 0}, abs=30)


def test_a_file_of_only_new_rows_or_of_a_moving_window_is_counted_and_pointed_out(first):
    tables = grown() | {"b": NEW["b"], "c": pl.concat([FIRST["c"][1000:], ROWS[30_000:31_000]])}
    payment = run_network(tables, **STUDY, since=first)["payment"]
    new = {site: own["counted"] for site, own in payment["since"]["sites"].items()}
    assert new == pytest.approx({"a": 500, "b": 1500, "c": 1000}, rel=0.25) and new["b"] == 1500
    assert "'b', 'c' were not found again" in " ".join(payment["notes"])


def test_under_masks_the_files_are_taken_to_hold_their_earlier_rows(first):
    results = run_network(grown(), **STUDY, since=first, secure_aggregation=True)
    assert amounts(results) == {"a": 250, "b": 750, "c": 0}
    assert "cannot tell which rows they share" in " ".join(results["payment"]["notes"])


def test_with_nothing_new_nothing_is_paid(first):
    results = run_network(FIRST, **STUDY, since=first)
    assert (
        "payouts" not in results
        and "No site has rows that are new" in results["warnings"][0]["detail"]
    )


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        (FIRST, {"since": "nowhere"}, "--since needs a finished run"),
        (FIRST, {"measure": "shapley"}, "needs aumann-shapley"),
        (FIRST, {"label": "column_0"}, "same label"),
        (FIRST, {"pool": None}, "--since is about money"),
        ({"a": FIRST["a"], "b": FIRST["b"], "C2": FIRST["c"]}, {}, "only renamed"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_training(first, tables, options, message):
    with pytest.raises(InputError, match=message):
        run_network(tables, **STUDY | {"since": first} | options)


def test_account_warns_of_rows_paid_twice_until_pay_puts_it_right(first, second, tmp_path):
    again = run_network(grown(), **STUDY, out=tmp_path / "again").folder
    note, _ = fedmerit.account([first, again])["notes"]
    assert "about 8,000 rows of 'a', 'b', 'c' are paid for in both" in note
    assert "New rows" in command("pay", again, "--since", first)
    assert not any("overlap" in note for note in fedmerit.account([first, again])["notes"])
    third = run_network(grown(c=ROWS[-900:]), **STUDY, since=second, out=tmp_path / "q3").folder
    assert fedmerit.account([first, second, third])["notes"] == []
    # Without the middle period, the last still paid for none of the first's rows.
    assert fedmerit.account([first, third])["notes"] == []
    fedmerit.pay(third, since=first)
    new = sum(own["counted"] for own in fedmerit.load(second)["payment"]["since"]["sites"].values())
    (note,) = (own for own in fedmerit.account([first, second, third])["notes"] if "overlap" in own)
    assert f"about {new:,.0f} rows" in note
    fresh = {site: ROWS[20_000 + 3000 * i :][:3000] for i, site in enumerate("abc")}
    apart = run_network(fresh, **STUDY, out=tmp_path / "apart").folder
    assert fedmerit.account([first, apart])["notes"] == []


def test_it_comes_from_a_study_file_and_real_sites_approve_and_check_it(first, link, tmp_path):
    write(tmp_path / "files", grown())
    shutil.copytree(first, tmp_path / "files/q1")
    lines = (
        'files = ["a.csv", "b.csv", "c.csv"]',
        'label = "y"',
        'model = "glm"',
        'since = "q1"',
        "pool = 1000",
    )
    (tmp_path / "files/study.toml").write_text("\n".join(lines))
    assert amounts(run_network(tmp_path / "files/study.toml"))["b"] == 750
    link.save(grown())
    link.run(**STUDY, since=first, out=tmp_path / "real")
    (plan,), (own,) = fedmerit.plans(link.folder / "b"), fedmerit.received(link.folder / "b")
    assert own.amount == "750.00" and "new since the run 'q1'" in str(plan.words)


@pytest.mark.parametrize("name", ["ba4158c/glm", "finished"])
def test_a_run_of_an_earlier_release_can_be_named(name):
    folder = Path(__file__).parent.parent / "fixtures/format-1" / name
    stored = fedmerit.load(folder)["sites"]
    rows = {site: own["rows_train"] + own["rows_validation"] for site, own in stored.items()}
    assert {site: own.counted for site, own in earlier_run(folder).sites.items()} == pytest.approx(
        rows, rel=0.02
    )


def test_new_people_with_the_inputs_of_earlier_ones_are_new(tmp_path):
    rows = sample("Adult", 3000, 0).select(
        "age", "education", "sex", "hours-per-week", "occupation", "y"
    )
    files = [{s: rows[1000 * i :][:size] for i, s in enumerate("abc")} for size in (600, 1000)]
    earlier = run_network(files[0], **STUDY, out=tmp_path / "earlier")
    results = run_network(files[1], **STUDY, since=earlier.folder)
    for own in results["payment"]["since"]["sites"].values():
        assert own["found_again"] == 1 and own["counted"] == pytest.approx(400, abs=5)


def test_the_reports_first_table_has_the_shares_that_were_paid(second):
    results, page = fedmerit.load(second), (second / "report.html").read_text()
    table = page.partition('<table id="sites"')[2].partition("</table>")[0]
    assert "Share of new rows" in table
    assert all(
        f"<b>{own['share']:.1%}</b>" in table for own in results["payment"]["sites"].values()
    )


def test_a_payment_still_verifies_once_rows_are_valued_otherwise(second, monkeypatch):
    monkeypatch.setattr("fedmerit.payouts.since._most_new", lambda *_: 7.0)
    assert fedmerit.pay(second, dry_run=True)["payouts"] != fedmerit.load(second)["payouts"]
    assert fedmerit.verify(second)


def test_the_terms_and_the_payment_name_the_earlier_run_alike(first, tmp_path):
    folder = shutil.copytree(first, tmp_path / "spring" / "run")
    results = run_network(grown(), **STUDY, since=folder)
    assert results["settings"]["since"] == results["payment"]["since"]["name"] == "spring/run"
